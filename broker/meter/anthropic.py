"""Anthropic Messages."""

from collections.abc import Mapping
from contextlib import suppress

import orjson

from broker.errors import BrokerError
from broker.executor import Api, Json
from broker.meter.models import Model
from broker.meter.prices import Tier, Usage
from broker.meter.wire import Demand, Outgoing, content_parts, count, objects, positive, tier_of

FORWARDED_HEADERS = ("anthropic-version", "anthropic-beta")
# Anthropic defines these tools, but the caller runs them.
CALLER_RUN_TOOLS = ("custom", "bash_", "text_editor_", "computer_", "memory_")
ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Anthropic:
    api: Api = "anthropic"
    vendor = "anthropic"
    turns_key = "messages"

    def demand(self, request: Json) -> Demand:
        parts = list(content_parts(request.get("messages")))
        sources = objects([part.get("source") for part in parts])
        tools = [str(tool.get("type") or "custom") for tool in objects(request.get("tools"))]
        return Demand(
            cap=positive(request, "max_tokens"),
            thinking_budget=count(request, "thinking", "budget_tokens"),
            has_unseen_input=bool(sources),
            provider_tools=[tool for tool in tools if not tool.startswith(CALLER_RUN_TOOLS)]
            + (["mcp"] if request.get("mcp_servers") else []),
            stored_ids=[str(holder["file_id"]) for holder in (*parts, *sources) if holder.get("file_id")]
            + ([str(request["container"])] if request.get("container") else []),
            tier=tier_of(request, "speed"),
        )

    def outgoing(self, request: Json, model: Model, cap: int, headers: Mapping[str, str]) -> Outgoing:
        sent = {"anthropic-version": "2023-06-01", "x-api-key": model.key}
        sent |= {name: headers[name] for name in FORWARDED_HEADERS if name in headers}
        return Outgoing(
            model.url("/v1/messages"), sent, request | {"model": model.info.provider_name, "max_tokens": cap}
        )

    def usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usage")
        written = count(usage, "cache_creation_input_tokens")
        written_1h = min(count(usage, "cache_creation", "ephemeral_1h_input_tokens"), written)
        found = Usage(
            input=count(usage, "input_tokens"),
            cache_read=count(usage, "cache_read_input_tokens"),
            cache_write=written - written_1h,
            cache_write_1h=written_1h,
            output=count(usage, "output_tokens"),
            reasoning=count(usage, "output_tokens_details", "thinking_tokens"),
        )
        return found if found.all_input else None

    def tier(self, reply: Json) -> Tier:
        return tier_of(reply.get("usage"), "speed")

    def assembler(self, request: Json) -> "MessageAssembler":
        return MessageAssembler()

    def error(self, error: BrokerError) -> Json:
        kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.detail, "code": error.code}}


class MessageAssembler:
    def __init__(self) -> None:
        self.finished = False
        self._message: Json = {"usage": {}}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def feed(self, data: bytes) -> bool:
        event = orjson.loads(data)
        match event.get("type"):
            case "content_block_delta":
                for name, piece in event["delta"].items():
                    if name != "type" and isinstance(piece, str):
                        self._pieces.setdefault((event["index"], name), []).append(piece)
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "message_start":
                self._message |= event["message"]
            case "message_delta":
                self._message |= event.get("delta") or {}
                # Counts are running totals, and a later event may leave some out.
                self._message["usage"] |= {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
            case "message_stop":
                self.finished = True
            case "error":
                self._message["error"] = event.get("error")
        return True

    def reply(self) -> Json:
        for (index, name), pieces in self._pieces.items():
            block, text = self._blocks.setdefault(index, {}), "".join(pieces)
            if name != "partial_json":
                block[name] = text
            else:
                # A call that the output cap cut off keeps its empty input.
                with suppress(orjson.JSONDecodeError):
                    block["input"] = orjson.loads(text)
        return self._message | {"content": list(self._blocks.values())}
