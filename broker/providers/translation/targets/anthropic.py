"""A provider of Anthropic's Messages."""

import re
from collections.abc import Iterator

from broker.executor import Json, ModelInfo
from broker.providers.formats.anthropic import MIN_THINKING_BUDGET
from broker.providers.formats.base import objects
from broker.providers.translation import schemas
from broker.providers.translation.neutral import (
    PDF,
    Call,
    Media,
    Piece,
    Prompt,
    Reply,
    Text,
    Turn,
    Untranslatable,
    given,
)
from broker.providers.translation.targets import effort

STREAMED: Json = {"stream": True}
THINKING = ("thinking", "redacted_thinking")
MAX_CACHE_MARKS = 4
# Later Claude models think adaptively, and refuse a budget and sampling settings.
_ADAPTIVE = re.compile(r"claude-(?!3|[a-z]+-4(-[0-6](?!\d)|-\d{8}|@|$))")
# Later ones still refuse their own thinking once anything before it has changed, such as the tools.
_BINDS_THINKING = re.compile(r"claude-[a-z]+-(5-\d(?!\d)|[6-9])")
BINDING_BETA = "thinking-binding-controls-2026-08-01"


def write(prompt: Prompt, model: ModelInfo) -> Json:
    if prompt.tools and prompt.choice == "required":
        # A call cannot be forced while the model thinks.
        for turn in prompt.turns:
            turn.reasoning = None
    messages = [{"role": turn.role, "content": content} for turn in prompt.turns if (content := _turn(turn))]
    body: Json = {"messages": messages, "max_tokens": prompt.cap or model.max_output_tokens}
    if system := _blocks(prompt.system):
        body["system"] = system
    if prompt.stop:
        body["stop_sequences"] = prompt.stop
    if prompt.tools:
        body |= _tools(prompt)
    is_adaptive = bool(_ADAPTIVE.search(model.provider_name))
    body |= _thinking(prompt, body["max_tokens"], is_adaptive=is_adaptive)
    if _BINDS_THINKING.search(model.provider_name) and any(turn.reasoning for turn in prompt.turns):
        # The caller knows nothing of that rule, and may change what it likes.
        body["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        prompt.headers["anthropic-beta"] = BINDING_BETA
    if is_adaptive or "thinking" in body:
        prompt.sampled()
    elif "temperature" in prompt.sampling:
        # It is refused together with `top_p`, and its scale ends at 1.
        body |= prompt.sampled("temperature", "top_k") | {"temperature": min(prompt.sampling["temperature"], 1)}
    else:
        body |= prompt.sampled("top_p", "top_k")
    if prompt.schema:
        shape = {"type": "json_schema", "schema": schemas.rewritten(prompt.schema, schemas.close)}
        body["output_config"] = body.get("output_config", {}) | {"format": shape}
    elif prompt.wants_json:
        raise Untranslatable("a request for JSON that has no schema")
    _mark_cache(body)
    return body


def _tools(prompt: Prompt) -> Json:
    tools = [
        {"name": name, "description": tool.description, "input_schema": schemas.of_arguments(tool.schema, prompt)}
        | ({"strict": True} if tool.is_strict else {})
        for name, tool in prompt.tools.items()
    ]
    choice: Json = {"type": "any" if prompt.choice == "required" else prompt.choice}
    if prompt.forced_tool:
        choice = {"type": "tool", "name": prompt.forced_tool}
    if not prompt.is_parallel and prompt.choice != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools, "tool_choice": choice}


def _thinking(prompt: Prompt, cap: int, *, is_adaptive: bool) -> Json:
    if (level := effort.level(prompt)) in (None, "none"):
        return {}
    budget = min(effort.budget(prompt), cap // 2)
    # With a budget, a run of tool calls must have begun with thinking of this model's own.
    opening = None
    for turn in prompt.turns:
        if turn.role == "assistant":
            opening = (opening or turn) if turn.calls else None
    can_go_on = is_adaptive or (budget >= MIN_THINKING_BUDGET and (opening is None or opening.reasoning))
    if not can_go_on or (prompt.tools and prompt.choice == "required"):
        prompt.dropped.add("reasoning effort")
        return {}
    if is_adaptive:
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _mark_cache(body: Json) -> None:
    """The other vendors cache unasked, so their callers set no marks. A lone question is not worth a write."""
    messages, system = body["messages"], body.get("system", [])
    marked = [
        block for blocks in (system, *(m["content"] for m in messages)) for block in blocks if "cache_control" in block
    ]
    for block in marked[:-MAX_CACHE_MARKS]:
        del block["cache_control"]
    if not marked and ("tools" in body or len(messages) > 1):
        # The last call ended two messages back, which may be further than the provider looks by itself.
        for blocks in (system, *(message["content"] for message in messages[-1:-4:-2])):
            if blocks and blocks[-1]["type"] not in THINKING:
                blocks[-1]["cache_control"] = {"type": "ephemeral"}


def _turn(turn: Turn) -> list[Json]:
    if not (turn.calls or turn.results):
        return _blocks(turn.content)
    thinking = [
        given(b, "type", "thinking", "signature", "data") for b in turn.reasoning or () if b["type"] in THINKING
    ]
    results = [
        {"type": "tool_result", "tool_use_id": result.call_id, "is_error": result.is_error}
        | {"content": _blocks(result.content) or ("It failed." if result.is_error else "")}
        for result in turn.results
    ]
    calls = [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.as_object} for call in turn.calls]
    return [*thinking, *results, *_blocks(turn.content), *calls]


def _blocks(content: list[Text | Media] | list[Text]) -> list[Json]:
    blocks: list[Json] = []
    for part in content:
        if isinstance(part, Media):
            blocks.append(_media(part))
        elif part.text and not part.text.isspace():
            blocks.append({"type": "text", "text": part.text})
            if part.cache:
                blocks[-1]["cache_control"] = part.cache
    return blocks


def _media(part: Media) -> Json:
    if not (part.is_image or part.type == PDF):
        raise part.untranslatable()
    inline = {"type": "base64", "media_type": part.type, "data": part.data}
    source = {"type": "url", "url": part.url} if part.url else inline
    return {"type": "image" if part.is_image else "document", "source": source}


def read(answer: Json) -> Reply:
    blocks = objects(answer["content"])
    return Reply(
        text="".join(block["text"] for block in blocks if block["type"] == "text"),
        thinking="".join(block["thinking"] for block in blocks if block["type"] == "thinking"),
        calls=[Call(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"],
        reasoning=[block for block in blocks if block["type"] in THINKING],
    )


def pieces(event: Json) -> Iterator[Piece]:
    delta = event.get("delta") or {}
    if delta.get("type") == "text_delta":
        yield "text", delta["text"]
    elif delta.get("type") == "thinking_delta":
        yield "thinking", delta["thinking"]
