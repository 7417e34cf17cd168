"""Tool calls in Anthropic Messages."""

from collections.abc import Sequence
from typing import Any

from broker.executor import Json
from broker.providers.formats.base import objects
from broker.providers.formats.tool_calls.base import ToolCall, after, arguments, named_event

CUT_OFF = ("max_tokens", "model_context_window_exceeded")


class AnthropicCalls:
    """The `ToolCalls` of `api: anthropic`."""

    marks: Sequence[bytes] = (b'"tool_use"',)
    keep_alive = named_event({"type": "ping"})

    def declared(self, request: Json) -> dict[str, Any]:
        return {str(tool.get("name")): tool.get("input_schema") for tool in objects(request.get("tools"))}

    def calls(self, reply: Json) -> list[ToolCall]:
        blocks = objects(reply.get("content"))
        cut = blocks[-1] if blocks and reply.get("stop_reason") in CUT_OFF else None
        return [
            ToolCall(block["name"], None if block is cut else arguments(block.get("input")))
            for block in blocks
            if block.get("type") == "tool_use"
        ]

    def begun_in(self, event: Json) -> list[str]:
        blocks = objects([event.get("content_block")])
        return [str(block.get("name")) for block in blocks if block.get("type") == "tool_use"]

    def without_calls(self, reply: Json, note: str) -> Json:
        content = [block for block in reply["content"] if block.get("type") != "tool_use"]
        return _ended(reply) | {"content": [*content, {"type": "text", "text": after(_has_text(reply), note)}]}

    def ending(self, kept: list[Json], reply: Json, note: str, *, has_calls: bool) -> bytes:
        at = {"index": kept[0]["index"]}
        events = [
            {"type": "content_block_start", **at, "content_block": {"type": "text", "text": ""}},
            {
                "type": "content_block_delta",
                **at,
                "delta": {"type": "text_delta", "text": after(_has_text(reply), note)},
            },
            {"type": "content_block_stop", **at},
        ]
        for event in kept:
            if event.get("type") == "message_delta":
                events.append(event if has_calls else event | {"delta": _ended(event.get("delta") or {})})
        return b"".join(map(named_event, [*events, {"type": "message_stop"}]))


def _has_text(reply: Json) -> bool:
    return any(block.get("text") for block in reply["content"])


def _ended(holder: Json) -> Json:
    return holder | {"stop_reason": "end_turn"} if holder.get("stop_reason") == "tool_use" else holder
