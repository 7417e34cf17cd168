"""Tool calls in Gemini's format, where each comes whole."""

from collections.abc import Sequence
from typing import Any

from broker.executor import Json
from broker.providers.formats.base import objects
from broker.providers.formats.gemini import each, fields_of
from broker.providers.formats.tool_calls.base import ToolCall, after, arguments, data_event


class GeminiCalls:
    """The `ToolCalls` of `api: gemini`."""

    marks: Sequence[bytes] = (b'"functionCall"',)
    keep_alive = data_event({"candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}, "index": 0}]})

    def declared(self, request: Json) -> dict[str, Any]:
        functions = [
            function for tool in each(request.get("tools")) for function in each(tool.get("functionDeclarations"))
        ]
        return {str(f.get("name")): f.get("parametersJsonSchema") or f.get("parameters") for f in functions}

    def calls(self, reply: Json) -> list[ToolCall]:
        # Vertex can stream a call's arguments in pieces, which are not put together here.
        return [
            ToolCall(call["name"], None if call.get("willContinue") else arguments(call.get("args")))
            for call in _called(reply)
            if call.get("name")
        ]

    def begun_in(self, event: Json) -> list[str]:
        return [str(call["name"]) for call in _called(event) if call.get("name")]

    def without_calls(self, reply: Json, note: str) -> Json:
        return _stripped(reply, after(_has_text(reply), note), set())

    def ending(self, kept: list[Json], reply: Json, note: str, *, has_calls: bool) -> bytes:
        note, noted = after(_has_text(reply), note), set[int]()
        return b"".join([data_event(_stripped(chunk, note, noted)) for chunk in kept])


def _parts(candidate: Json) -> list[Json]:
    return objects(fields_of(candidate.get("content")).get("parts"))


def _has_text(reply: Json) -> bool:
    parts = (part for candidate in objects(reply.get("candidates")) for part in _parts(candidate))
    return any(part.get("text") and not part.get("thought") for part in parts)


def _called(reply: Json) -> list[Json]:
    return objects([part.get("functionCall") for one in objects(reply.get("candidates")) for part in _parts(one)])


def _stripped(reply: Json, note: str, noted: set[int]) -> Json:
    """`noted` has the candidates that have had the note."""
    candidates = []
    for candidate in objects(reply.get("candidates")):
        parts, index = _parts(candidate), candidate.get("index", 0)
        rest = [part for part in parts if "functionCall" not in part]
        if len(rest) < len(parts):
            rest.append({"text": "" if index in noted else note})
            noted.add(index)
            candidate = candidate | {"content": {"role": "model", "parts": rest}}
        candidates.append(candidate)
    return reply | {"candidates": candidates}
