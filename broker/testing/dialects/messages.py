"""Anthropic's Messages."""

import re
from collections.abc import Iterator, Mapping

from broker.executor import Api, Json
from broker.testing.dialects.base import (
    COMBINATORS,
    calls_as_text,
    late_error,
    named_event,
    parts_of,
    subschemas,
    text_of,
)
from broker.testing.errors import require
from broker.testing.script import Asked, Served
from broker.testing.tokens import prefix_digests
from broker.testing.vendors import Vendor

MAX_CACHE_MARKERS = 4
LEAST_THINKING_BUDGET = 1024
IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
THINKING = ("thinking", "redacted_thinking")
OTHER_FORMATS_FIELDS = ("stream_options", "max_completion_tokens", "reasoning_effort", "response_format", "stop", "n")
# Only a signature with this mark can be verified. Any other may be a real one.
SIGNATURE_MARK = "scripted"
_UNBOUND_MODEL = re.compile(r"claude-(3|[a-z]+-4|[a-z]+-5$)")


class MessagesDialect:
    """`POST /v1/messages`."""

    api: Api = "anthropic"

    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked:
        from_user = [message["content"] for message in body["messages"] if message["role"] == "user"]
        blocks = [block for content in from_user for block in parts_of(content)]
        return Asked(
            self.api,
            body,
            headers,
            model=body["model"],
            streamed=bool(body.get("stream")),
            cap=None if path.endswith("count_tokens") else body["max_tokens"],
            step=sum(message["role"] == "assistant" for message in body["messages"]),
            prompt="\n".join(map(text_of, from_user)),
            tool_results=[text_of(block.get("content")) for block in blocks if block["type"] == "tool_result"],
            tools=[tool.get("name") for tool in body.get("tools", ())],
        )

    def check(self, asked: Asked, vendor: Vendor) -> None:
        body = asked.body
        if vendor.name == "llama.cpp":
            return
        require("anthropic-version" in asked.headers, "anthropic-version: header is required")
        for name in OTHER_FORMATS_FIELDS if asked.cap is not None else ("max_tokens", "stream", "temperature"):
            require(name not in body, f"{name}: Extra inputs are not permitted")
        require(body["messages"], "messages: at least one message is required")
        _check_tools(body.get("tools", []))
        _check_thinking(asked)
        _check_pairs(body["messages"])
        for n, message in enumerate(body["messages"], 1):
            is_prefill = n == len(body["messages"]) and message["role"] == "assistant"
            require(message["content"] or is_prefill, f"messages.{n - 1}: all messages must have non-empty content")
            if message["role"] == "assistant" and parts_of(message["content"]):
                last = message["content"][-1]["type"]
                require(last != "thinking", "The final block in an assistant message cannot be `thinking`.")
        blocks, markers = self.prompt(body)
        require(len(markers) <= MAX_CACHE_MARKERS, "A maximum of 4 blocks with cache_control may be provided.")
        for block in blocks:
            _check_block(block)
        if not _UNBOUND_MODEL.match(asked.model):
            _check_binding(body, blocks)

    def prompt(self, body: Json) -> tuple[list[Json], list[int]]:
        blocks = [*body.get("tools", ()), *_blocks(body.get("system"))]
        blocks += [block | {"role": m["role"]} for m in body["messages"] for block in _blocks(m["content"])]
        markers = {n for n, block in enumerate(blocks) if block.get("cache_control")}
        return blocks, sorted(markers | ({len(blocks) - 1} if body.get("cache_control") else set()))

    def reply(self, served: Served) -> Json:
        return late_error(served) or self._message(served)

    def stream(self, served: Served) -> Iterator[str]:
        whole, error = self._message(served), late_error(served)
        if error and not served.turn.text:
            yield named_event("error", error=error["error"])
            return
        opening: Json = whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
        yield named_event("message_start", message=opening)
        arguments = (text for _, text in calls_as_text(served))
        for index, block in enumerate(whole["content"]):
            empty: Json
            if block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": text} for text in served.turn.pieces()]
            elif block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": f"{field}_delta", field: block[field]} for field in empty]
            else:
                empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": next(arguments, "{}")}]
            yield named_event("content_block_start", index=index, content_block=block | empty)
            for delta in deltas:
                yield named_event("content_block_delta", index=index, delta=delta)
            if error and block["type"] == "text":
                yield named_event("error", error=error["error"])
                return
            yield named_event("content_block_stop", index=index)
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield named_event("message_delta", delta=ending, usage={"output_tokens": served.output_tokens})
        yield named_event("message_stop")

    def _message(self, served: Served) -> Json:
        turn, asked = served.turn, served.asked
        content: list[Json] = []
        if turn.thinking:
            signature = _signature(self.prompt(asked.body)[0], turn.thinking)
            content.append({"type": "thinking", "thinking": turn.thinking, "signature": signature})
        content += [{"type": "text", "text": turn.text}] if turn.text else []
        for n, (tool, args) in enumerate(turn.tool_calls):
            is_whole = isinstance(args, dict) and not (served.cut_off and n == len(turn.tool_calls) - 1)
            call = {"type": "tool_use", "id": f"toolu_{served.id}_{n}", "name": tool}
            content.append(call | {"input": args if is_whole else {}})
        usual = "max_tokens" if served.cut_off else "tool_use" if turn.tool_calls else "end_turn"
        return {
            "id": served.id,
            "type": "message",
            "role": "assistant",
            "model": asked.model,
            # A cap of 0 only warms the cache.
            "content": [] if asked.cap == 0 else content,
            "stop_reason": turn.finish or usual,
            "stop_sequence": None,
            "usage": {
                "input_tokens": turn.input_tokens,
                "cache_read_input_tokens": turn.cache_read_tokens,
                "cache_creation_input_tokens": turn.cache_write_tokens,
                "output_tokens": served.output_tokens,
            }
            | {name: asked.body[name] for name in ("inference_geo", "speed") if name in asked.body},
        } | dict(turn.reply_fields)


def _blocks(content: object) -> list[Json]:
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else parts_of(content)


def _check_tools(tools: list[Json]) -> None:
    names = [tool["name"] for tool in tools if "name" in tool]
    require(len(set(names)) == len(names), "tools: Tool names must be unique.")
    for n, tool in enumerate(tools):
        if tool.get("type", "custom") != "custom":
            continue
        place, schema = f"tools.{n}.custom", tool["input_schema"]
        require(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]), f"{place}.name: String should match pattern")
        require(schema.get("type") == "object", f"{place}.input_schema.type: Input should be 'object'")
        for name in schema.get("properties", ()):
            require(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name), f"{place}.input_schema: Property keys should match")
        for inner in subschemas(schema):
            is_old = isinstance(inner.get("items"), list) or isinstance(inner.get("required"), bool)
            require(not is_old, f"{place}.input_schema: JSON schema is invalid. It must match draft 2020-12.")
        require(
            not schema.keys() & set(COMBINATORS),
            f"{place}.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level",
        )


def _check_thinking(asked: Asked) -> None:
    thinking = asked.body.get("thinking") or {}
    if thinking.get("type") != "enabled":
        return
    budget = thinking["budget_tokens"]
    require(budget >= LEAST_THINKING_BUDGET, "thinking.enabled.budget_tokens: Input should be at least 1024")
    is_interleaved = "interleaved-thinking" in asked.headers.get("anthropic-beta", "")
    require(
        asked.cap is None or asked.cap > budget or is_interleaved,
        "`max_tokens` must be greater than `thinking.budget_tokens`.",
    )
    require(asked.body.get("temperature", 1) == 1, "`temperature` may only be set to 1 when thinking is enabled.")


def _check_pairs(messages: list[Json]) -> None:
    """Each call's result comes before anything else in the user's next turn."""
    unanswered: list[str] = []
    seen: set[str] = set()
    without_results = "`tool_use` ids were found without `tool_result` blocks immediately after"
    previous = None
    for message in messages:
        role = message["role"]
        require(role in ("user", "assistant", "system"), f"messages: Unexpected role {role!r}.")
        require(not unanswered or role == "user" or previous == role, without_results)
        for block in _blocks(message["content"]):
            if block["type"] == "tool_use":
                require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), "tool_use.id: String should match pattern")
                require(block["id"] not in seen, "`tool_use` ids must be unique")
                require(isinstance(block["input"], dict), "tool_use.input: Input should be a valid dictionary")
                seen.add(block["id"])
                unanswered.append(block["id"])
            elif block["type"] == "tool_result":
                require(block["tool_use_id"] in unanswered, "unexpected `tool_use_id` found in `tool_result` blocks")
                unanswered.remove(block["tool_use_id"])
            elif role == "user":
                require(not unanswered, without_results)
        previous = role
    require(not unanswered, without_results)


def _check_block(block: Json) -> None:
    match block:
        case {"type": "text", "text": text}:
            require(text.strip(), "messages: text content blocks must contain non-whitespace text")
        case {"type": "image", "source": {"type": "base64", "media_type": media_type}}:
            require(media_type in IMAGE_TYPES, f"image.source.base64.media_type: Input should be one of {IMAGE_TYPES}")
        case {"type": "thinking"}:
            require(block.get("signature"), "Invalid `signature` in `thinking` block")
        case {"type": "tool_result"}:
            require(block.get("content") or not block.get("is_error"), "content cannot be empty if `is_error` is true")
            for inner in parts_of(block.get("content")):
                _check_block(inner)


def _signature(before: list[Json], thinking: str) -> str:
    """Binds the thinking to the tools, the system prompt and the messages before it."""
    *_, digest = prefix_digests([*(block for block in before if block.get("type") not in THINKING), {"is": thinking}])
    return SIGNATURE_MARK + digest


def _check_binding(body: Json, blocks: list[Json]) -> None:
    binding = (body.get("thinking") or {}).get("block_binding") or {}
    if binding.get("prefix_mismatch_behavior") == "drop_block":
        return
    for n, block in enumerate(blocks):
        if block.get("type") == "thinking" and block["signature"].startswith(SIGNATURE_MARK):
            require(
                block["signature"] == _signature(blocks[:n], block["thinking"]),
                "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
            )
