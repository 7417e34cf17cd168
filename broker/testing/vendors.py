"""How vendors that share a wire format differ. The facts come from their SDKs, recorded traffic and bug reports."""

from dataclasses import dataclass
from typing import Literal

from broker.executor import Api

# Shut down by January 2027.
RETIRED_MODELS = frozenset(
    {"gpt-5", "gpt-5-mini", "gpt-5-nano", "gpt-5-codex", "claude-sonnet-4-5", "gemini-2.5-flash", "gemini-2.5-pro"}
)

Quirk = Literal[
    # What it refuses.
    "no_max_tokens",
    "no_schema_refs",
    "no_broken_arguments",
    "no_empty_assistant",
    "no_user_after_tool",
    "no_reasoning_content",
    "needs_reasoning_back",
    "cap_must_fit",
    "outputs_follow_calls",
    # What it lets through.
    "loose_schemas",
    "any_content_part",
    "cuts_input",
    # How it replies.
    "short_call_ids",
    "calls_at_index_0",
    "calls_finish_as_stop",
    "signs_calls",
    "content_parts",
    "plain_reasoning",
    "no_finish_reason",
    "always_completed",
    "reports_cost",
    "keeps_alive",
]


@dataclass(frozen=True)
class Vendor:
    """One provider's variation on the formats that it serves."""

    name: str
    apis: tuple[Api, ...] = ("openai-chat",)
    quirks: tuple[Quirk, ...] = ()
    needs_key: bool = True
    overflow: str = ""
    """Its words for too long an input, with `{tokens}` and `{limit}`. Default: those of the format's own vendor."""
    reasoning_field: str = "reasoning_content"
    cached_field: str | None = None
    """Where chat usage counts cache hits, if not in `prompt_tokens_details`."""
    stream_usage: Literal["own_chunk", "last_chunk", "every_chunk", "in_choice", "x_groq"] = "own_chunk"
    late_error: Literal["chunk", "event", "choice", "finish_reason"] = "chunk"
    """How a chat reply reports a failure once its 200 has been sent."""


PLAIN = Vendor("plain", ("openai-chat", "openai-responses", "anthropic", "gemini"), needs_key=False)
"""Serves every format by the rules of the vendor that defined it."""

_OPENAI_APIS: tuple[Api, ...] = ("openai-chat", "openai-responses")
_REQUESTED = "maximum context length is {limit} tokens. However, you requested"

VENDORS = {
    vendor.name: vendor
    for vendor in (
        PLAIN,
        Vendor("openai", _OPENAI_APIS, ("no_max_tokens",)),
        Vendor("anthropic", ("anthropic",)),
        Vendor(
            "gemini",
            ("gemini", "openai-chat"),
            ("no_schema_refs", "signs_calls", "calls_at_index_0", "calls_finish_as_stop"),
            overflow="The input token count ({tokens}) exceeds the maximum number of tokens allowed ({limit}).",
            reasoning_field="",
            stream_usage="every_chunk",
        ),
        Vendor(
            "openrouter",
            _OPENAI_APIS,
            ("reports_cost", "keeps_alive", "cap_must_fit", "any_content_part"),
            overflow=f"This endpoint's {_REQUESTED} about {{tokens}} tokens. Please reduce the length of either one.",
            reasoning_field="reasoning",
            stream_usage="last_chunk",
            late_error="choice",
        ),
        Vendor(
            "groq",
            quirks=("no_reasoning_content",),
            overflow="Please reduce the length of the messages or completion.",
            reasoning_field="reasoning",
            stream_usage="x_groq",
            late_error="event",
        ),
        Vendor(
            "mistral",
            quirks=(
                "content_parts",
                "short_call_ids",
                "no_user_after_tool",
                "no_empty_assistant",
                "no_reasoning_content",
                "any_content_part",
            ),
            overflow="Prompt contains {tokens} tokens and 0 draft tokens, too large for model with {limit} maximum "
            "context length",
            cached_field="num_cached_tokens",
            stream_usage="last_chunk",
            late_error="finish_reason",
        ),
        Vendor(
            "deepseek",
            _OPENAI_APIS,
            ("needs_reasoning_back", "plain_reasoning", "outputs_follow_calls", "cap_must_fit", "keeps_alive"),
            overflow=f"This model's {_REQUESTED} {{tokens}} tokens. Please reduce the length of the messages.",
            cached_field="prompt_cache_hit_tokens",
            stream_usage="last_chunk",
        ),
        Vendor(
            "kimi",
            quirks=("needs_reasoning_back", "no_empty_assistant"),
            overflow="Invalid request: Your request exceeded model token limit: {limit} (requested: {tokens})",
            cached_field="cached_tokens",
            stream_usage="in_choice",
        ),
        Vendor(
            "xai",
            _OPENAI_APIS,
            overflow="This model's maximum prompt length is {limit} but the request contains {tokens} tokens.",
        ),
        Vendor("snowflake", quirks=("no_finish_reason",)),
        Vendor(
            "vllm",
            quirks=("cap_must_fit", "no_broken_arguments", "loose_schemas"),
            needs_key=False,
            overflow=f"This model's {_REQUESTED} {{tokens}} tokens. Please reduce the length of the messages.",
            reasoning_field="reasoning",
        ),
        Vendor(
            "llama.cpp",
            (*_OPENAI_APIS, "anthropic"),
            ("no_broken_arguments", "always_completed", "plain_reasoning", "loose_schemas"),
            needs_key=False,
            overflow="request ({tokens} tokens) exceeds the available context size ({limit} tokens), try increasing it",
        ),
        Vendor(
            "ollama",
            quirks=("cuts_input", "calls_at_index_0", "no_broken_arguments", "loose_schemas"),
            needs_key=False,
            reasoning_field="reasoning",
        ),
    )
}
