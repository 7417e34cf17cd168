"""Tool calls in OpenAI Responses."""

import secrets
from collections.abc import Sequence
from typing import Any

from broker.executor import Json
from broker.providers.formats.base import objects
from broker.providers.formats.openai_responses import LAST_EVENTS
from broker.providers.formats.tool_calls.base import ToolCall, after, arguments, named_event
from broker.providers.request import ModelRequest

# The tools that OpenAI defines and the caller runs, by the type of their calls.
DEFINED = {
    "local_shell_call": "local_shell",
    "shell_call": "shell",
    "apply_patch_call": "apply_patch",
    "computer_call": "computer",
}
CALL_TYPES = ("function_call", "custom_tool_call", *DEFINED)
# A provider that has stored a response wants a result for each of its calls. So the id of one whose calls were taken
# out names them, after this mark, and a request that goes on from it is given their results.
WITHHELD = "~"
NOT_RUN = "This call did not run: policy refused it, or it was not approved in time."
NOT_RUN_RESULTS: dict[str, Json] = {
    "function_call": {"output": NOT_RUN},
    "custom_tool_call": {"output": NOT_RUN},
    "local_shell_call": {"output": NOT_RUN},
    "apply_patch_call": {"output": NOT_RUN, "status": "failed"},
    "shell_call": {"output": [{"stdout": "", "stderr": NOT_RUN, "outcome": {"type": "exit", "exit_code": 1}}]},
}
# How the id of the broker's own message starts. Clients expect hexadecimal digits.
NOTE_ID = "msg_00000000"


class ResponsesCalls:
    """The `ToolCalls` of `api: openai-responses`."""

    marks: Sequence[bytes] = (b'_call"',)
    keep_alive = named_event({"type": "keepalive"})

    def declared(self, request: Json) -> dict[str, Any]:
        holders = (request, *objects(request.get("input")))
        tools = [tool for holder in holders if "tools" in holder for tool in objects(holder["tools"])]
        tools += [
            inner | {"namespace": tool.get("name")}
            for tool in tools
            if "tools" in tool
            for inner in objects(tool["tools"])
        ]
        return {_name(tool): tool.get("parameters") for tool in tools}

    def calls(self, reply: Json) -> list[ToolCall]:
        return [ToolCall(_name(item), _arguments(item)) for item in _calls(reply.get("output"))]

    def begun_in(self, event: Json) -> list[str]:
        return [_name(item) for item in _calls([event.get("item")])]

    def without_calls(self, reply: Json, note: str) -> Json:
        first = reply["output"].index(_calls(reply["output"])[0])
        return _cut(reply, first, _message(_after(reply, first, note)))

    def ending(self, kept: list[Json], reply: Json, note: str, *, has_calls: bool) -> bytes:
        index = kept[0]["output_index"]
        message = _message(note := _after(reply, index, note))
        [part], at = message["content"], {"item_id": message["id"], "output_index": index, "content_index": 0}
        last = next((event["type"] for event in kept if event.get("type") in LAST_EVENTS), LAST_EVENTS[0])
        events: list[tuple[str, Json]] = [
            ("output_item.added", {"output_index": index, "item": message | {"status": "in_progress", "content": []}}),
            ("content_part.added", {**at, "part": part | {"text": ""}}),
            ("output_text.delta", {**at, "delta": note, "logprobs": []}),
            ("output_text.done", {**at, "text": note, "logprobs": []}),
            ("content_part.done", {**at, "part": part}),
            ("output_item.done", {"output_index": index, "item": message}),
            (last.removeprefix("response."), {"response": _cut(reply, index, message)}),
        ]
        return b"".join(
            named_event({"type": f"response.{kind}", "sequence_number": number, **data})
            for number, (kind, data) in enumerate(events, kept[0].get("sequence_number") or 0)
        )


def answer_withheld_calls(request: ModelRequest) -> None:
    """For a request that may go on from a response whose calls were taken out."""
    previous = request.outline.get("previous_response_id")
    if isinstance(previous, str) and WITHHELD in previous:
        request.body["previous_response_id"], *calls = previous.split(WITHHELD)
        add_results(request.body, calls)
    for item in objects(request.outline.get("input")):
        # Some SDKs send back only a message's id, and the provider never had this one.
        if "content" not in item and str(item.get("id")).startswith(NOTE_ID):
            item.clear()
            item.update(role="assistant", content=NOT_RUN)


def named_calls(items: Any) -> list[str]:
    """Each call as `TYPE.CALL_ID`, which is all that its result needs."""
    return [f"{item['type']}.{item.get('call_id')}" for item in _calls(items)]


def add_results(request: Json, calls: list[str]) -> None:
    """Says of each of these `named_calls` that it did not run, unless the request has its result."""
    given = request.get("input") or []
    given = given if isinstance(given, list) else [{"role": "user", "content": given}]
    answered = {str(item.get("call_id")) for item in objects(given)}
    request["input"] = [
        {"type": f"{kind}_output", "call_id": call_id, **NOT_RUN_RESULTS[kind]}
        | ({"id": call_id} if kind == "local_shell_call" else {})
        for kind, _, call_id in (call.partition(".") for call in calls)
        if kind in NOT_RUN_RESULTS and call_id not in answered
    ] + given


def _calls(items: Any) -> list[Json]:
    return [item for item in objects(items) if item.get("type") in CALL_TYPES and not _is_hosted(item)]


def _is_hosted(item: Json) -> bool:
    return isinstance(place := item.get("environment"), dict) and place.get("type") != "local"


def _name(item: Json) -> str:
    """Of a tool or a call. Codex puts each MCP server's tools in a namespace, and its hook joins the two names."""
    if not (name := item.get("name")):
        kind = str(item.get("type"))
        return DEFINED.get(kind) or kind.removesuffix("_use_preview")
    namespace = str(item.get("namespace"))
    return f"{namespace.removesuffix('__')}__{name}" if namespace.startswith("mcp__") else str(name)


def _arguments(item: Json) -> Json | None:
    if item.get("status") == "incomplete":
        return None
    match item["type"]:
        case "function_call":
            return arguments(item.get("arguments"))
        case "custom_tool_call":
            return {"input": item.get("input")}
        case "local_shell_call" | "shell_call":
            return arguments(item.get("action"))
    return {name: item[name] for name in ("operation", "action", "actions") if name in item}


def _after(reply: Json, index: int, note: str) -> str:
    return after(any(item.get("type") == "message" for item in reply["output"][:index]), note)


def _message(note: str) -> Json:
    content = [{"type": "output_text", "text": note, "annotations": []}]
    named = {"id": NOTE_ID + secrets.token_hex(20), "type": "message"}
    return named | {"role": "assistant", "status": "completed", "content": content}


def _cut(reply: Json, index: int, message: Json) -> Json:
    output, dropped = reply["output"][:index], reply["output"][index:]
    # OpenAI refuses a reasoning item that comes back without the item that followed it.
    while output and output[-1].get("type") == "reasoning":
        output.pop()
    calls = named_calls(dropped) if reply.get("store") else []
    return reply | {"id": WITHHELD.join([reply.get("id", ""), *calls]), "output": [*output, message]}
