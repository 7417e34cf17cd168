"""Tool calls in OpenAI Chat Completions, with the older `function_call`."""

from collections.abc import Sequence
from typing import Any

from broker.executor import Json
from broker.providers.formats.base import objects
from broker.providers.formats.tool_calls.base import ToolCall, after, arguments, data_event

CALL_FIELDS = ("tool_calls", "function_call")


class ChatCalls:
    """The `ToolCalls` of `api: openai-chat`."""

    marks: Sequence[bytes] = (b'"tool_calls"', b'"function_call"')
    keep_alive = b": waiting\n\n"

    def declared(self, request: Json) -> dict[str, Any]:
        functions = _functions(request.get("tools")) + objects(request.get("functions"))
        return {str(function.get("name")): function.get("parameters") for function in functions}

    def calls(self, reply: Json) -> list[ToolCall]:
        return [
            ToolCall(call["name"], {"input": call["input"]} if "input" in call else arguments(call.get("arguments")))
            for call in _called(reply, "message")
        ]

    def begun_in(self, event: Json) -> list[str]:
        return [str(call["name"]) for call in _called(event, "delta") if call.get("name")]

    def without_calls(self, reply: Json, note: str) -> Json:
        choices = []
        for choice in reply["choices"]:
            if any(map(choice["message"].get, CALL_FIELDS)):
                said = choice["message"].get("content") or ""
                content = (
                    [*said, {"type": "text", "text": note}] if isinstance(said, list) else said + after(said, note)
                )
                choice = _stripped(choice, "message", has_calls=False)
                choice["message"]["content"] = content
            choices.append(choice)
        return reply | {"choices": choices}

    def ending(self, kept: list[Json], reply: Json, note: str, *, has_calls: bool) -> bytes:
        chunks, noted = [], set()
        note = after(any(choice["message"].get("content") for choice in reply["choices"]), note)
        for chunk in kept:
            choices = []
            for choice in objects(chunk.get("choices")):
                delta, index = choice.get("delta") or {}, choice.get("index", 0)
                choices.append(stripped := _stripped(choice, "delta", has_calls=has_calls))
                if index not in noted and any(map(delta.get, CALL_FIELDS)):
                    noted.add(index)
                    said = delta.get("content")
                    stripped["delta"]["content"] = (said if isinstance(said, str) else "") + note
            if chunk.get("usage") or any(choice["delta"] or choice.get("finish_reason") for choice in choices):
                chunks.append(chunk | {"choices": choices})
        return b"".join(map(data_event, chunks)) + b"data: [DONE]\n\n"


def _functions(tools: Any) -> list[Json]:
    """Of declared tools, or of calls."""
    return objects([tool.get("function") or tool.get("custom") for tool in objects(tools)])


def _called(reply: Json, field: str) -> list[Json]:
    called = []
    for choice in reply.get("choices") or ():
        message = choice.get(field) or {}
        called += _functions(message.get("tool_calls"))
        if older := message.get("function_call"):
            called.append(older)
    return called


def _stripped(choice: Json, field: str, *, has_calls: bool) -> Json:
    rest = {name: value for name, value in (choice.get(field) or {}).items() if name not in CALL_FIELDS}
    is_for_calls = choice.get("finish_reason") in CALL_FIELDS and not has_calls
    return choice | {field: rest} | ({"finish_reason": "stop"} if is_for_calls else {})
