"""Anthropic Messages."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from broker.errors import BrokerError
from broker.executor import Api, Json
from broker.providers.deployments import USUAL_CAP, Deployment
from broker.providers.formats.base import (
    Assembler,
    OnText,
    RequestBounds,
    content_parts,
    count,
    error_in,
    has_any,
    objects,
    positive,
    tier_of,
    tool_name,
)
from broker.providers.prices import REGION, Tier, Usage
from broker.providers.request import ModelRequest, Outgoing
from broker.util.jsontext import dumps, loads

FORWARDED_HEADERS = ("anthropic-version", "anthropic-beta")
# Anthropic defines these tools, but the caller runs them.
CALLER_RUN_TOOLS = ("custom", "bash_", "text_editor_", "computer_", "memory_")
# The counts at the top of `usage` leave these iterations out.
SIDE_PASSES = ("compaction", "advisor_message")
COUNTED_TOOLS = ("web_search", "web_fetch", "advisor")
MIN_THINKING_BUDGET = 1024
# The most that Anthropic adds to the prompt for one of the tools that it defines.
DEFINED_TOOL_TOKENS = 5000
COUNTED_FIELDS = ("messages", "system", "tools", "tool_choice", "thinking", "output_config", "cache_control")
ANY_REGION = ("global", "not_available", "")
ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
MEDIA_KEYS = (b'"source"', b'"file_id"')


class Anthropic:
    """The `Format` of `api: anthropic`."""

    api: Api = "anthropic"
    call_paths: Sequence[str] = ("/v1/messages",)
    count_paths: Sequence[str] = ("/v1/messages/count_tokens",)
    turns_key = "messages"
    image_tokens = 6_000
    counted_tools: Collection[str] = ("web_search", "web_fetch")

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-api-key": key}

    def bounds(self, request: Json) -> RequestBounds:
        bounds = RequestBounds(
            # A call with no output warms the cache.
            cap=0 if request.get("max_tokens") == 0 else positive(request, "max_tokens"),
            thinking_budget=count(request, "thinking", "budget_tokens"),
            caches_unasked=False,
            tier=_tier(request),
        )
        tools = _provider_tools(request)
        bounds.provider_tools = [tool_name(tool["type"]) for tool in tools] + ["mcp"] * bool(request.get("mcp_servers"))
        bounds.other_models = [str(tool["model"]) for tool in tools if tool.get("model")]
        defined = [tool for tool in objects(request.get("tools")) if tool.get("type") not in (None, "custom")]
        bounds.added_tokens = DEFINED_TOOL_TOKENS * len(defined)
        if fallbacks := request.get("fallbacks"):
            if not isinstance(fallbacks, list):
                detail = "Policy cannot judge a model that the provider picks. In `fallbacks`, list models by name."
                raise BrokerError(400, "invalid_request", detail)
            bounds.fallbacks = [(str(entry.get("model")), _tier(request | entry)) for entry in objects(fallbacks)]
        if isinstance(thread := request.get("thread"), dict):
            bounds.refer_to(thread.get("previous_message_id"))
        container, managed = request.get("container"), request.get("context_management")
        if isinstance(container, dict):
            own_skills = (s.get("skill_id") for s in objects(container.get("skills")) if s.get("type") != "anthropic")
            bounds.refer_to(container.get("id"), *own_skills)
        else:
            bounds.refer_to(container)
        edits = objects(managed.get("edits")) if isinstance(managed, dict) else []
        bounds.passes += any(str(edit.get("type")).startswith("compact") for edit in edits)
        parts = content_parts(request.get("messages"))
        for part in parts:
            if "file_id" in part:
                bounds.refer_to(part["file_id"])
            if "source" in part and isinstance(source := part["source"], dict):
                bounds.refer_to(source.get("file_id"))
                parts += objects(source.get("content"))
                if part.get("type") == "image":
                    bounds.add_image(source.get("data"))
                elif source.get("type") not in ("text", "content"):
                    bounds.add_document(source.get("data"))
        return bounds

    def has_only_text(self, turns: bytes) -> bool:
        return not has_any(turns, MEDIA_KEYS)

    def outgoing(self, request: ModelRequest, model: Deployment, cap: int) -> Outgoing:
        asked = request.outline
        body = asked | {"model": model.info.provider_name, "max_tokens": cap}
        if _provider_tools(asked):
            body["tools"] = [_limited(tool, model.config.max_tool_uses) for tool in asked["tools"]]
        if request.bounds.fallbacks:
            body["fallbacks"] = [
                entry | {"max_tokens": min(positive(entry, "max_tokens") or cap, cap)}
                for entry in objects(asked["fallbacks"])
            ]
        # The model's own ceiling can be below what an agent asks for, and the provider refuses a budget above the cap.
        if MIN_THINKING_BUDGET < cap <= count(asked, "thinking", "budget_tokens") < count(asked, "max_tokens"):
            body["thinking"] = asked["thinking"] | {"budget_tokens": cap - 1}
        return Outgoing("/v1/messages", body, _headers(request.headers))

    def counting(self, request: ModelRequest, model: Deployment) -> Outgoing:
        body = request.outline | {"model": model.info.provider_name}
        return Outgoing("/v1/messages/count_tokens", body, _headers(request.headers))

    def counting_of_call(self, request: ModelRequest, model: Deployment) -> Outgoing | None:
        if request.outline.get("thread"):
            return None
        body = {name: request.outline[name] for name in COUNTED_FIELDS if name in request.outline}
        return Outgoing(
            "/v1/messages/count_tokens", body | {"model": model.info.provider_name}, _headers(request.headers)
        )

    def failure(self, reply: Json) -> Json | None:
        return error_in(reply)

    def has_output(self, reply: Json) -> bool:
        return bool(reply.get("content"))

    def usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usage")
        if not isinstance(usage, dict):
            return None
        found = _tokens(usage)
        iterations = objects(usage.get("iterations"))
        found.model = next((str(i.get("model")) for i in iterations if i.get("type") == "fallback_message"), "")
        for iteration in iterations:
            # A model that declined is paid only if it had begun to write.
            declined = found.model and iteration.get("model") != found.model and count(iteration, "output_tokens")
            if iteration.get("type") in SIDE_PASSES or declined:
                found.side_passes.append((str(iteration.get("model") or ""), _tokens(iteration)))
        if isinstance(used := usage.get("server_tool_use"), dict):
            found.tool_uses = {name.removesuffix("_requests"): n for name in used if (n := count(used, name))}
        return found if found.all_input or found.side_passes else None

    def tier(self, reply: Json) -> Tier:
        return _tier(reply.get("usage"))

    def stored_ids(self, request: Json, reply: Json) -> list[str]:
        containers = [container.get("id") for container in objects([reply.get("container")])]
        results = objects([block.get("content") for block in objects(reply.get("content"))])
        files = [part.get("file_id") for part in content_parts(results)]
        thread = [reply.get("id")] if request.get("thread") else []
        return [id for id in containers + files + thread if isinstance(id, str)]

    def assembler(self, request: Json, on_text: OnText | None) -> "MessageAssembler":
        return MessageAssembler(on_text)

    def error(self, error: BrokerError) -> Json:
        kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.detail, "code": error.code}}

    def error_event(self, error: BrokerError) -> str:
        return f"event: error\ndata: {dumps(self.error(error))}\n\n"


def _tier(source: Any) -> Tier:
    tier = tier_of(source, "speed", REGION)
    return {name: value for name, value in tier.items() if name != REGION or value not in ANY_REGION}


def _provider_tools(request: Json) -> list[Json]:
    return [t for t in objects(request.get("tools")) if not str(t.get("type") or "custom").startswith(CALLER_RUN_TOOLS)]


def _limited(tool: Any, uses: int) -> Any:
    if not isinstance(tool, dict) or tool_name(tool.get("type")) not in COUNTED_TOOLS:
        return tool
    if tool.get("model"):
        tool = tool | {"max_tokens": min(positive(tool, "max_tokens") or USUAL_CAP, USUAL_CAP)}
    return tool | {"max_uses": min(positive(tool, "max_uses") or uses, uses)}


def _headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | {name: headers[name] for name in FORWARDED_HEADERS if name in headers}


def _tokens(usage: Any) -> Usage:
    written = count(usage, "cache_creation_input_tokens")
    written_1h = min(count(usage, "cache_creation", "ephemeral_1h_input_tokens"), written)
    return Usage(
        input=count(usage, "input_tokens"),
        cache_read=count(usage, "cache_read_input_tokens"),
        cache_write=written - written_1h,
        cache_write_1h=written_1h,
        output=count(usage, "output_tokens"),
        reasoning=count(usage, "output_tokens_details", "thinking_tokens"),
    )


class MessageAssembler(Assembler):
    """The `Assembler` of its streams."""

    def __init__(self, on_text: OnText | None) -> None:
        self._on_text = on_text
        self._message: Json = {"usage": {}}
        self._blocks: dict[int, Json] = {}
        self._deltas: defaultdict[int, list[Json]] = defaultdict(list)

    def feed(self, data: bytes) -> bool:
        event = loads(data)
        match event.get("type"):
            case "content_block_delta":
                self._deltas[event["index"]].append(event["delta"])
                if self._on_text and isinstance(text := event["delta"].get("text"), str):
                    self._on_text(text)
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                self.has_output = True
            case "message_start":
                self._message |= event["message"]
            case "message_delta":
                self._message |= event.get("delta") or {}
                # Counts are running totals, and a later event may leave some out.
                self._message["usage"] |= {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
            case "message_stop":
                self.finished = True
            case "error":
                self.failure = self._message["error"] = error_in(event) or event
        return True

    def reply(self) -> Json:
        for index, deltas in self._deltas.items():
            block = self._blocks.setdefault(index, {})
            for name in sorted(set().union(*deltas) - {"type"}):
                pieces = [piece for delta in deltas if type(piece := delta.get(name)) is str]
                if name == "partial_json":
                    # A call that the output cap cut off keeps its empty input.
                    with suppress(ValueError):
                        block["input"] = loads("".join(pieces))
                elif pieces:
                    block[name] = "".join(pieces)
        return self._message | {"content": list(self._blocks.values())}
