"""How the loop writes a conversation, and reads a reply, in each wire format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import orjson

from broker.executor import Api, Json, ToolResult, ToolSpec


@dataclass(slots=True)
class ToolCall:
    id: str
    tool: str
    args: Json | None
    """None if the model's arguments were not a JSON object."""


@dataclass(slots=True)
class Turn:
    message: Json
    text: str
    calls: list[ToolCall]
    cut_off: bool


class Format(Protocol):
    def begin(self, system: str, prompt: str, tools: Sequence[ToolSpec]) -> Json: ...

    def read(self, reply: Json) -> Turn: ...

    def results(self, results: Sequence[tuple[ToolCall, ToolResult]]) -> list[Json]: ...


def user_says(text: str) -> Json:
    return {"role": "user", "content": text}


class Chat:
    def begin(self, system: str, prompt: str, tools: Sequence[ToolSpec]) -> Json:
        offered = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
            for t in tools
        ]
        request = {"messages": [{"role": "system", "content": system}, user_says(prompt)]}
        return request | {"tools": offered} if offered else request

    def read(self, reply: Json) -> Turn:
        choice = reply["choices"][0]
        said = choice["message"]
        text, wanted = said.get("content") or said.get("refusal") or "", said.get("tool_calls") or []
        message = {"role": "assistant", "content": text} | ({"tool_calls": wanted} if wanted else {})
        calls = [ToolCall(c["id"], c["function"]["name"], _parsed(c["function"].get("arguments"))) for c in wanted]
        return Turn(message, text, calls, choice.get("finish_reason") == "length")

    def results(self, results: Sequence[tuple[ToolCall, ToolResult]]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": call.id, "content": result.text} for call, result in results]


class Messages:
    def begin(self, system: str, prompt: str, tools: Sequence[ToolSpec]) -> Json:
        offered = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in tools]
        request: Json = {"system": system, "messages": [user_says(prompt)]}
        return request | {"tools": offered} if offered else request

    def read(self, reply: Json) -> Turn:
        blocks = reply["content"]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [ToolCall(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
        return Turn({"role": "assistant", "content": blocks}, text, calls, reply.get("stop_reason") == "max_tokens")

    def results(self, results: Sequence[tuple[ToolCall, ToolResult]]) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result.text, "is_error": result.is_error}
            for call, result in results
        ]
        return [{"role": "user", "content": blocks}]


def _parsed(arguments: str | None) -> Json | None:
    try:
        value = orjson.loads(arguments or "{}")
    except orjson.JSONDecodeError:
        return None
    return value if isinstance(value, dict) else None


FORMATS: dict[Api, Format] = {"openai-chat": Chat(), "anthropic": Messages()}
