"""Requests and replies of every format, as the OpenTelemetry GenAI conventions write messages."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from broker.executor import Json
from broker.util.jsontext import loads

_ROLES = {"model": "assistant", "developer": "system"}
_FINISH_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "completed"), "stop"),
    **dict.fromkeys(("max_tokens", "incomplete"), "length"),
    **dict.fromkeys(("refusal", "safety"), "content_filter"),
}


def system_instructions(request: Json) -> list[Json]:
    return list(_parts(request.get("system") or request.get("instructions") or request.get("systemInstruction")))


def input_messages(request: Json) -> list[Json]:
    turns = request.get("messages") or request.get("input") or request.get("contents") or []
    return [_message(turn) for turn in (turns if isinstance(turns, list) else [turns])]


def output_messages(reply: Json) -> list[Json]:
    """One for each choice."""
    messages = []
    for choice in reply.get("choices") or reply.get("candidates") or [reply]:
        parts = list(_parts(choice.get("message") or choice.get("output") or choice.get("content")))
        given = (choice.get(name) for name in ("finish_reason", "finishReason", "stop_reason", "status"))
        reason = str(next(filter(None, given), "stop")).lower()
        calls_tools = any(part["type"] == "tool_call" for part in parts)
        finish_reason = "tool_call" if calls_tools else _FINISH_REASONS.get(reason, reason)
        messages.append({"role": "assistant", "parts": parts, "finish_reason": finish_reason})
    return messages


def _message(turn: Any) -> Json:
    parts = list(_parts(turn))
    kinds = {part["type"] for part in parts}
    usual = "assistant" if kinds & {"tool_call", "reasoning"} else "user"
    role = str(turn.get("role") or usual) if isinstance(turn, dict) else usual
    return {"role": "tool" if kinds == {"tool_call_response"} else _ROLES.get(role, role), "parts": parts}


def _parts(value: Any) -> Iterator[Json]:
    """Images, audio and documents are named by their type, without their bytes."""
    match value:
        case None | "":
            pass
        case str(text):
            yield {"type": "text", "content": text}
        case list(items):
            for item in items:
                yield from _parts(item)
        case {"tool_call_id": call_id} | {"tool_use_id": call_id} | {"call_id": call_id, "output": _}:
            yield {
                "type": "tool_call_response",
                "id": call_id,
                "response": _text(value.get("content") or value.get("output")),
            }
        case {"functionResponse": dict(result)}:
            yield {"type": "tool_call_response", "id": result.get("id"), "response": result.get("response")}
        case {"functionCall": dict(call)} | {"function": dict(call)}:
            yield _tool_call(value.get("id") or call.get("id"), call)
        case {"type": "tool_use" | "function_call" | "custom_tool_call"}:
            yield _tool_call(value.get("call_id") or value.get("id"), value)
        case {"thinking": thought} | {"thought": True, "text": thought} | {"type": "reasoning", "summary": thought}:
            yield {"type": "reasoning", "content": _text(thought)}
        case {"text": str(text)}:
            yield {"type": "text", "content": text}
        case {"role": _} | {"parts": _} | {"content": _}:
            yield from _parts([value.get(name) for name in ("content", "parts", "tool_calls")])
        case dict():
            yield {"type": str(value.get("type") or next(iter(value), "unknown"))}


def _text(value: Any) -> str:
    return "".join(part.get("content", "") for part in _parts(value))


def _tool_call(call_id: Any, call: Json) -> Json:
    arguments = next((call[name] for name in ("arguments", "input", "args") if name in call), None)
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = loads(arguments)
    return {"type": "tool_call", "id": call_id, "name": call.get("name"), "arguments": arguments}
