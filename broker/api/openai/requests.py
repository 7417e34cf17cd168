"""What Responses and Chat Completions share: reading a body as a task's request."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from broker.api import uploads
from broker.api.context import RequestContext
from broker.api.openai import models
from broker.api.wording import checked
from broker.errors import BrokerError
from broker.executor import Json
from broker.schemas.checks import Check
from broker.schemas.tasks import TaskRequest

# Values that ask for nothing, which many clients send unprompted.
NEUTRAL: Mapping[str, Sequence[object]] = {
    **dict.fromkeys(("tools", "functions", "include", "stop"), ([],)),
    **dict.fromkeys(("n", "temperature", "top_p", "store"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs"), (0,)),
    **dict.fromkeys(("tool_choice", "service_tier", "truncation"), ("auto",)),
    "parallel_tool_calls": (True, False),
    "modalities": (["text"],),
}
_OWN_TOOLS = "The agent runs its own tools, and cannot call yours. Offer them as a connector."
_LIMITS = "Bound the task with `broker: {limits: {max_cost_usd, max_steps, timeout_s}}`."
ADVICE = {
    **dict.fromkeys(("tools", "functions", "tool_choice", "function_call"), _OWN_TOOLS),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "max_completion_tokens", "max_tool_calls"), _LIMITS),
    "store": "Every task is recorded.",
    "conversation": "Use `previous_response_id`.",
}


class Turn(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class Body(BaseModel):
    model: str = "auto"
    stream: bool = False
    metadata: dict[str, str] = Field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    broker: Json = Field(default_factory=dict)
    """Any fields of `POST /v1/tasks`."""


Shape = TypeVar("Shape", bound=Body)


def unsupported(name: str, advice: str) -> BrokerError:
    return BrokerError(400, "unsupported_parameter", f"`{name[:100]}` is not supported. {advice}", param=name[:100])


async def read(context: RequestContext, shape: type[Shape]) -> Shape:
    body = await context.read_json(lambda body: uploads.at(body, "broker", "workspace", "archive"))
    return checked(shape, honoured(body, shape.model_fields))


def honoured(body: Json, known: Container[str]) -> Json:
    for name, value in body.items():
        if value is not None and name not in known and value not in NEUTRAL.get(name, ()):
            raise unsupported(name, ADVICE.get(name, "A task is many model calls, made by an agent. Leave it out."))
    return {name: value for name, value in body.items() if value is not None}


def transcript(items: Sequence[Json], place: str) -> str:
    """A lone message from the user is the input as it is. More than that is laid out with each speaker's role."""
    turns = []
    for number, item in enumerate(items):
        here, kind = f"{place}.{number}", item.get("type", "message")
        if kind == "reasoning":
            continue  # This API's own running commentary, sent back with the rest of an output.
        if kind != "message" or item.get("role") in ("tool", "function") or item.get("tool_calls"):
            raise unsupported(here, f"Only messages are taken. {_OWN_TOOLS}")
        turn = checked(Turn, item, here)
        parts = [turn.content] if isinstance(turn.content, str) else [_text(part, here) for part in turn.content]
        turns.append((turn.role, "\n".join(parts)))
    if [role for role, _ in turns] == ["user"]:
        return turns[0][1]
    return "\n\n".join(f"[{role}]\n{text}" for role, text in turns)


def _text(part: Json, place: str) -> str:
    if part.get("type") not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise unsupported(f"{place}.content: {part.get('type')}", "Send text, and files as `broker: {files}`.")
    return str(part["text"])


def as_request(context: RequestContext, body: Body, text: str, format: Json, **more: Any) -> TaskRequest:
    request = checked(TaskRequest, body.broker, "broker")
    people = body.model_dump(include={"user", "safety_identifier"}, exclude_none=True)
    labels = request.labels | body.metadata | people
    settled: Json = {
        "input": "\n\n".join(filter(None, (request.input, text))),
        "team": request.team or context.team,
        "labels": labels,
        "stream": body.stream,
    }
    if of_format := _format_checks(format):
        settled["checks"] = [*request.checks, *of_format]
    return checked(TaskRequest, request.given_fields() | settled | models.choice(context, body.model) | more)


def _format_checks(format: Json) -> list[Check]:
    match format:
        case {"type": "json_schema", "schema": schema} | {"type": "json_schema", "json_schema": {"schema": schema}}:
            return [checked(Check, {"json_schema": schema})]
        case {"type": "json_object"}:
            return [Check(json_schema={"type": "object"})]
    if format and format.get("type") != "text":
        raise unsupported("format", "Give `text`, `json_object`, or `json_schema` with a schema.")
    return []
