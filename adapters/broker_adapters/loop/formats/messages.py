"""Anthropic's Messages."""

import re
from typing import Any

from broker.executor import Json, ToolResult
from broker_adapters.loop.formats.base import Format, Results, ToolCall, Turn, count, parsed, shortened

CACHED = {"type": "ephemeral"}
THINKING = ("thinking", "redacted_thinking")
INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# These do not bind thinking to what came before it, and may refuse a call that comes back without it.
_KEEPS_THINKING = re.compile(r"claude-(3|[a-z]+-4)|deepseek|kimi|minimax|glm", re.IGNORECASE)


class Messages(Format):
    """The `anthropic` format."""

    api = "anthropic"
    key = "messages"

    def begin(self, system: str) -> Json:
        # One marker ends the prefix that tasks share. The request's own follows the conversation as it grows.
        prefix = {"system": [{"type": "text", "text": system, "cache_control": CACHED}]} if system else {}
        return {**prefix, "cache_control": CACHED, "messages": []}

    def declare(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def read(self, reply: Json) -> Turn:
        text = "".join(block["text"] for block in reply["content"] if block["type"] == "text")
        blocks: list[Json] = []
        calls = []
        # The API writes blank text and can end on thinking, but takes neither back.
        for block in reply["content"]:
            if block["type"] == "tool_use":
                calls.append(call := ToolCall(block["id"], block["name"], parsed(block["input"])))
                blocks.append(block | {"input": call.args or {}})
            elif block["type"] != "text" or block["text"].strip():
                blocks.append(block)
        while blocks and blocks[-1]["type"] in THINKING:
            blocks.pop()
        entries, usage = [{"role": "assistant", "content": blocks}] if blocks else [], reply.get("usage")
        return Turn(entries, text, calls, count(usage, *INPUT_COUNTS), count(usage, "output_tokens"))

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
        return entry | {"content": [shortened(block, "content", notice) for block in entry["content"]]}

    def from_other_model(self, entries: list[Json]) -> list[Json]:
        def without_thinking(entry: Json) -> Json:
            return entry | {"content": [block for block in entry["content"] if block["type"] not in THINKING]}

        plain = (without_thinking(entry) if self.is_models(entry) else entry for entry in entries)
        return [entry for entry in plain if entry["content"]]

    def after_edit(self, entries: list[Json]) -> list[Json]:
        return entries if _KEEPS_THINKING.search(self.model) else self.from_other_model(entries)
