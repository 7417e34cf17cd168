"""How the loop writes a conversation, and reads a reply, in each wire format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import orjson

from broker.executor import Api, Image, Json, ToolResult, ToolSpec

CACHED = {"type": "ephemeral"}
# Some providers refuse a call's result unless the reasoning that led to the call comes with it.
SENT_BACK = ("tool_calls", "reasoning_content", "reasoning_details")


@dataclass(slots=True)
class ToolCall:
    id: str
    tool: str
    args: Json | None
    """None if the model's arguments were not a JSON object."""


@dataclass(slots=True)
class Turn:
    entries: list[Json]
    """What the reply adds to the conversation."""
    text: str
    calls: list[ToolCall]
    cut_off: bool
    tokens: int
    """The size of the conversation with this turn, by the provider's count."""
    refused: bool
    """The provider's filter stopped it, so what there is of it is no answer."""


Results = Sequence[tuple[ToolCall, ToolResult]]


class Format(Protocol):
    key: str
    """The request's list of entries. Its first entry from the user is the task."""

    def begin(self, system: str) -> Json: ...

    def declare(self, name: str, tool: ToolSpec) -> Json: ...

    def read(self, reply: Json) -> Turn: ...

    def results(self, results: Results) -> list[Json]: ...

    def is_models(self, entry: Json) -> bool: ...

    def without_output(self, entry: Json, notice: str) -> Json:
        """The entry with any long tool output replaced by the notice."""


def user_says(text: str) -> Json:
    return {"role": "user", "content": text}


class Chat:
    key = "messages"

    def begin(self, system: str) -> Json:
        return {"messages": [{"role": "system", "content": system}]}

    def declare(self, name: str, tool: ToolSpec) -> Json:
        function = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return {"type": "function", "function": function}

    def read(self, reply: Json) -> Turn:
        choice = reply["choices"][0]
        said = choice["message"]
        text, wanted = said.get("content") or said.get("refusal") or "", said.get("tool_calls") or []
        message = {"role": "assistant", "content": text}
        if wanted:
            message |= {field: said[field] for field in SENT_BACK if said.get(field)}
        calls = [ToolCall(c["id"], c["function"]["name"], _parsed(c["function"].get("arguments"))) for c in wanted]
        tokens = _sum(reply, "prompt_tokens", "completion_tokens")
        reason = choice.get("finish_reason")
        return Turn([message], text, calls, reason == "length", tokens, reason == "content_filter")

    def results(self, results: Results) -> list[Json]:
        entries: list[Json] = [{"role": "tool", "tool_call_id": call.id, "content": r.text} for call, r in results]
        # A tool message can hold only text in this format.
        images = [{"type": "image_url", "image_url": {"url": _data_url(i)}} for _, r in results for i in r.images]
        return [*entries, {"role": "user", "content": images}] if images else entries

    def is_models(self, entry: Json) -> bool:
        return bool(entry["role"] == "assistant")

    def without_output(self, entry: Json, notice: str) -> Json:
        is_output = entry["role"] == "tool" or (entry["role"] == "user" and isinstance(entry["content"], list))
        return _shortened(entry, "content", notice) if is_output else entry


class Responses:
    key = "input"

    def begin(self, system: str) -> Json:
        # Nothing is kept at the provider: its reasoning comes back encrypted, and travels with the conversation.
        return {"instructions": system, "input": [], "store": False}

    def declare(self, name: str, tool: ToolSpec) -> Json:
        described = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return {"type": "function", **described, "strict": False}

    def read(self, reply: Json) -> Turn:
        items = reply["output"]
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
        wanted = [item for item in items if item["type"] == "function_call"]
        calls = [ToolCall(item["call_id"], item["name"], _parsed(item["arguments"])) for item in wanted]
        cut_off = reply.get("status") == "incomplete"
        refused = cut_off and (reply.get("incomplete_details") or {}).get("reason") == "content_filter"
        return Turn(items, text, calls, cut_off, _sum(reply, "input_tokens", "output_tokens"), refused)

    def results(self, results: Results) -> list[Json]:
        def output(result: ToolResult) -> Any:
            images = [{"type": "input_image", "image_url": _data_url(image)} for image in result.images]
            return [{"type": "input_text", "text": result.text}, *images] if images else result.text

        return [{"type": "function_call_output", "call_id": call.id, "output": output(r)} for call, r in results]

    def is_models(self, entry: Json) -> bool:
        return entry.get("role") != "user" and entry.get("type") != "function_call_output"

    def without_output(self, entry: Json, notice: str) -> Json:
        return _shortened(entry, "output", notice) if entry.get("type") == "function_call_output" else entry


class Messages:
    key = "messages"

    def begin(self, system: str) -> Json:
        # One marker ends the prefix that tasks share. The request's own follows the conversation as it grows.
        prefix = [{"type": "text", "text": system, "cache_control": CACHED}]
        return {"system": prefix, "cache_control": CACHED, "messages": []}

    def declare(self, name: str, tool: ToolSpec) -> Json:
        return {"name": name, "description": tool.description, "input_schema": tool.parameters}

    def read(self, reply: Json) -> Turn:
        blocks = reply["content"]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [ToolCall(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
        tokens = _sum(reply, "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
        entries, reason = [{"role": "assistant", "content": blocks}] if blocks else [], reply.get("stop_reason")
        cut_off = reason in ("max_tokens", "model_context_window_exceeded")
        return Turn(entries, text, calls, cut_off, tokens, reason == "refusal")

    def results(self, results: Results) -> list[Json]:
        def content(result: ToolResult) -> Any:
            sources = [{"type": "base64", "media_type": i.media_type, "data": i.base64} for i in result.images]
            images = [{"type": "image", "source": source} for source in sources]
            return [{"type": "text", "text": result.text}, *images] if images else result.text

        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": content(result), "is_error": result.is_error}
            for call, result in results
        ]
        return [{"role": "user", "content": blocks}]

    def is_models(self, entry: Json) -> bool:
        return bool(entry["role"] == "assistant")

    def without_output(self, entry: Json, notice: str) -> Json:
        if entry["role"] != "user" or isinstance(entry["content"], str):
            return entry
        return entry | {"content": [_shortened(block, "content", notice) for block in entry["content"]]}


def _parsed(arguments: str | None) -> Json | None:
    try:
        value = orjson.loads(arguments or "{}")
    except orjson.JSONDecodeError:
        return None
    return value if isinstance(value, dict) else None


def _sum(reply: Json, *counts: str) -> int:
    usage = reply.get("usage") or {}
    return sum(usage.get(name) or 0 for name in counts)


def _data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


def _shortened(holder: Json, field: str, notice: str) -> Json:
    output = holder[field]
    return holder if isinstance(output, str) and len(output) <= 2 * len(notice) else holder | {field: notice}


FORMATS: dict[Api, Format] = {"openai-chat": Chat(), "openai-responses": Responses(), "anthropic": Messages()}
