"""The Responses API."""

from collections.abc import AsyncIterator
from datetime import datetime

from pydantic import Field
from starlette.responses import Response

from broker.api.context import RequestContext
from broker.api.http import idempotency_key
from broker.api.openai import requests, retries
from broker.api.openai.commentary import commentary
from broker.api.openai.streams import TaskStream
from broker.api.wording import checked, notice, summary
from broker.errors import BrokerError
from broker.executor import Json
from broker.schemas import Incoming
from broker.schemas.tasks import Message, TaskView
from broker.services import protocols
from broker.util.jsontext import encode

LIMITS = ("max_cost", "max_steps", "timeout")
STATUSES = {"queued": "queued", "succeeded": "completed", "failed": "failed", "cancelled": "cancelled"}


class Text(Incoming):
    format: Json = Field(default_factory=dict)


class Creation(requests.Body):
    input: str | list[Json] = ""
    instructions: str = ""
    background: bool = False
    previous_response_id: str | None = None
    text: Text = Text()


class Retrieval(Incoming):
    stream: bool = False
    starting_after: int = -1


async def create(context: RequestContext) -> Json | Response:
    task_id, is_streamed, is_background = await _submit(context)
    await context.drop_body()
    if is_streamed:
        return _stream(context, task_id)
    task = await protocols.settled(context.services, context.caller, task_id, 0 if is_background else float("inf"))
    return await _response(context, task, is_polled=is_background) | {"background": is_background}


async def _submit(context: RequestContext) -> tuple[str, bool, bool]:
    """Returns only what the reply needs, so that the body is not in memory while the task runs."""
    body = await requests.read(context, Creation)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    text, earlier = requests.transcript([*instructions, *items], "input"), body.previous_response_id
    if earlier and await _answer(context, earlier, text):
        return earlier, body.stream, body.background
    request = requests.as_request(context, body, text, body.text.format, **({"follows": earlier} if earlier else {}))
    return await retries.submit_once(context, request), body.stream, body.background


async def retrieve(context: RequestContext) -> Json | Response:
    query = checked(Retrieval, dict(context.request.query_params))
    task = await context.services.tasks.get(context.caller, context["id"])
    if query.stream:
        return _stream(context, task.id, query.starting_after)
    return await _response(context, task, is_polled=True)


async def cancel(context: RequestContext) -> Json:
    task = await context.services.tasks.cancel(context.caller, context["id"])
    return await _response(context, task, is_polled=True)


async def _answer(context: RequestContext, task_id: str, text: str) -> bool:
    """A response that follows a question is the answer to it, and stays the same task."""
    services, caller, key = context.services, context.caller, idempotency_key(context.request.headers)
    if not key and retries.taken(context) and await protocols.was_last_told(services, caller, task_id, text):
        return True
    is_repeat = key and await protocols.was_told(services, caller, task_id, key)
    if not is_repeat and (await services.tasks.get(caller, task_id)).waiting_for != "input":
        return False
    await services.tasks.tell(caller, task_id, checked(Message, {"text": text}).text, key)
    return True


def _outline(task: TaskView) -> Json:
    return {
        "id": task.id,
        "object": "response",
        "created_at": int(datetime.fromisoformat(task.created_at).timestamp()),
        "status": "in_progress",
        "model": task.executor,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "metadata": task.labels,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


async def _response(context: RequestContext, task: TaskView, *, is_polled: bool) -> Json:
    response = _outline(task) | {"status": STATUSES.get(task.status, "in_progress")}
    response["broker"] = summary(task, context.base_url)
    if task.status == "succeeded":
        response["output"] = [_message(task, task.output or "", "completed")]
    elif protocols.is_held_up(task):
        response["output"] = [_message(task, notice(task, context.base_url), "incomplete")]
        # A poller should go on polling while someone else decides, but a question is for the poller itself.
        if task.waiting_for == "input" or not is_polled:
            response.update(status="incomplete", incomplete_details={"reason": f"waiting_for_{task.waiting_for}"})
    elif task.ended_at:
        response["error"] = {"code": task.stop_reason, "message": notice(task, context.base_url)}
        if task.stop_reason in LIMITS:
            response.update(status="incomplete", incomplete_details={"reason": task.stop_reason})
    if task.steps:
        used = await protocols.tokens(context.services, task)
        cached = {"cached_tokens": used["cache_read_tokens"], "cache_write_tokens": used["cache_write_tokens"]}
        response["usage"] = {
            "input_tokens": used["input_tokens"],
            "input_tokens_details": cached,
            "output_tokens": used["output_tokens"],
            "output_tokens_details": {"reasoning_tokens": used["reasoning_tokens"]},
            "total_tokens": used["input_tokens"] + used["output_tokens"],
        }
    return response


def _message(task: TaskView, text: str, status: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"id": f"msg_{task.id}", "type": "message", "role": "assistant", "status": status, "content": [part]}


def _stream(context: RequestContext, task_id: str, starting_after: int = -1) -> Response:
    number = 0

    def frame(type: str, data: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (type.encode(), encode({"type": type, "sequence_number": number, **data}))

    async def frames() -> AsyncIterator[bytes]:
        nonlocal number
        async for type, data in _events(context, task_id):
            # The end of a stream that was held up has numbers that the task, once it goes on, uses for other events.
            if number > starting_after or (data.get("response", {}).get("status") or "in_progress") != "in_progress":
                yield frame(f"response.{type}", data)
            number += 1

    def error_frame(error: BrokerError) -> bytes:
        # The specification has the fields at the top, and the SDKs raise only for those under `error`.
        fields = {"code": error.code, "message": error.detail, "param": None}
        return frame("error", fields | {"error": fields})

    return TaskStream(task_id, frames(), error_frame)


async def _events(context: RequestContext, task_id: str) -> AsyncIterator[tuple[str, Json]]:
    outline = _outline(await context.services.tasks.get(context.caller, task_id))
    yield "created", {"response": outline}
    yield "in_progress", {"response": outline}

    reasoning: Json = {"id": f"rs_{task_id}", "type": "reasoning", "summary": []}
    place: Json = {"item_id": reasoning["id"], "output_index": 0, "summary_index": 0}
    yield "output_item.added", {"output_index": 0, "item": reasoning}
    yield "reasoning_summary_part.added", place | {"part": {"type": "summary_text", "text": ""}}
    pieces = []
    async for piece in commentary(context, task_id):
        pieces.append(piece)
        yield "reasoning_summary_text.delta", place | {"delta": piece}
    part = {"type": "summary_text", "text": "".join(pieces)}
    reasoning["summary"] = [part]
    yield "reasoning_summary_text.done", place | {"text": part["text"]}
    yield "reasoning_summary_part.done", place | {"part": part}
    yield "output_item.done", {"output_index": 0, "item": reasoning}

    response = await _response(
        context, await protocols.settled(context.services, context.caller, task_id), is_polled=False
    )
    for message in response["output"]:
        [part], place = message["content"], {"item_id": message["id"], "output_index": 1, "content_index": 0}
        yield "output_item.added", {"output_index": 1, "item": message | {"status": "in_progress", "content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": 1, "item": message}
    response["output"].insert(0, reasoning)
    # The protocol has no event for a cancel.
    yield "failed" if response["status"] == "cancelled" else response["status"], {"response": response}
