"""Chat Completions. It has no way to say that there is no answer, so a task that fails or is held up is an error."""

from collections.abc import AsyncIterator
from datetime import datetime

from pydantic import Field
from starlette.responses import Response

from broker.api.context import RequestContext
from broker.api.openai import requests, retries
from broker.api.openai.commentary import commentary
from broker.api.openai.streams import TaskStream
from broker.api.wording import notice, summary
from broker.errors import BrokerError
from broker.executor import Json
from broker.providers.formats.openai_chat import error_body
from broker.schemas.tasks import TaskView
from broker.services import protocols
from broker.util.jsontext import encode

DONE = b"data: [DONE]\n\n"


class Creation(requests.Body):
    messages: list[Json] = Field(min_length=1)
    response_format: Json = Field(default_factory=dict)
    stream_options: Json = Field(default_factory=dict)


async def create(context: RequestContext) -> Json | Response:
    task_id, is_streamed, with_usage = await _submit(context)
    await context.drop_body()
    if is_streamed:
        return TaskStream(task_id, _frames(context, task_id, with_usage), _error_frame)
    task = await _answered(context, task_id)
    choice = {"index": 0, "message": {"role": "assistant", "content": task.output or ""}, "finish_reason": "stop"}
    extras = {"usage": await _usage(context, task), "broker": summary(task, context.base_url)}
    return _outline(task, "chat.completion") | {"choices": [choice]} | extras


async def _submit(context: RequestContext) -> tuple[str, bool, bool]:
    """Returns only what the reply needs, so that the body is not in memory while the task runs."""
    body = await requests.read(context, Creation)
    text = requests.transcript(body.messages, "messages")
    task_id = await retries.submit_once(context, requests.as_request(context, body, text, body.response_format))
    return task_id, body.stream, bool(body.stream_options.get("include_usage"))


async def _answered(context: RequestContext, task_id: str) -> TaskView:
    task = await protocols.settled(context.services, context.caller, task_id)
    if task.status == "succeeded":
        return task
    status, code = (424, f"task_{task.status}") if task.ended_at else (409, "task_waiting")
    raise BrokerError(status, code, notice(task, context.base_url), broker=summary(task, context.base_url))


async def _frames(context: RequestContext, task_id: str, with_usage: bool) -> AsyncIterator[bytes]:
    def chunk(delta: Json, finish_reason: str | None = None, **extras: Json) -> bytes:
        return _frame(outline | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}], **extras})

    outline = _outline(await context.services.tasks.get(context.caller, task_id), "chat.completion.chunk")
    yield chunk({"role": "assistant", "content": ""})
    async for piece in commentary(context, task_id):
        yield chunk({"reasoning_content": piece})
    task = await _answered(context, task_id)
    yield chunk({"content": task.output or ""})
    yield chunk({}, "stop", broker=summary(task, context.base_url))
    if with_usage:
        yield _frame(outline | {"choices": [], "usage": await _usage(context, task)})
    yield DONE


def _frame(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


def _error_frame(error: BrokerError) -> bytes:
    return _frame({"error": error_body(error)["error"] | error.extra}) + DONE


def _outline(task: TaskView, object: str) -> Json:
    created = int(datetime.fromisoformat(task.created_at).timestamp())
    return {"id": task.id, "object": object, "created": created, "model": task.executor}


async def _usage(context: RequestContext, task: TaskView) -> Json | None:
    """Unknown for an executor that calls models on its own account."""
    if not task.steps:
        return None
    used = await protocols.tokens(context.services, task)
    return {
        "prompt_tokens": used["input_tokens"],
        "completion_tokens": used["output_tokens"],
        "total_tokens": used["input_tokens"] + used["output_tokens"],
        "prompt_tokens_details": {"cached_tokens": used["cache_read_tokens"]},
        "completion_tokens_details": {"reasoning_tokens": used["reasoning_tokens"]},
    }
