"""OpenAI Chat Completions, which many other servers speak too."""

import re
from collections.abc import Collection, Sequence
from typing import Literal, get_args

from msgspec import Raw, Struct, field
from msgspec.json import Decoder

from broker.errors import BrokerError
from broker.executor import Api, Json
from broker.providers.deployments import Deployment
from broker.providers.formats.base import (
    OnText,
    RequestBounds,
    content_parts,
    count,
    counts,
    objects,
    positive,
    reported_cost,
    tier_of,
    tool_name,
)
from broker.providers.formats.chat_stream import ChatAssembler, failure_in, has_output
from broker.providers.prices import Tier, Usage
from broker.providers.request import ModelRequest, Outgoing
from broker.util.jsontext import dumps

IMAGE_TOKENS = 50_000
# Fields with which a server does more work, or other work, than one model answering.
PROVIDER_FEATURES = {
    "web_search_options": "web_search",
    "search_parameters": "web_search",
    "plugins": "plugins",
    "models": "models",
    "preset": "preset",
    "enable_search": "web_search",
    "search_settings": "web_search",
    "compound_custom": "compound",
    "data_sources": "data_sources",
}
# Where Kimi, DeepSeek and Mistral count cache hits.
CACHE_HIT_FIELDS = ("cached_tokens", "prompt_cache_hit_tokens", "num_cached_tokens")
LONG_WRITES = ("prompt_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens")
CAP_FIELDS = ("max_completion_tokens", "max_tokens")
CHOICES_FIELDS = frozenset(("n", "best_of", "n_cmpl"))
# Local servers let the last two override the cap.
ALL_CAP_FIELDS = frozenset((*CAP_FIELDS, "n_predict", "max_new_tokens"))
TextPart = Literal["text", "refusal", "thinking"]
TEXT_PARTS = get_args(TextPart)
# OpenAI's newer models refuse `max_tokens`, while other servers may ignore its successor and so run uncapped.
_WANTS_NEW_CAP_FIELD = re.compile(r"https://[^/]*\.(openai|azure)\.com(/|$)")
_IS_LIST = re.compile(rb"\[").match


class _TextTurn(Struct, gc=False):
    """Reading a turn as this skips its text, and fails if it has audio."""

    content: Raw = field(default_factory=Raw)
    audio: None = None


class _TextPart(Struct, gc=False):
    """Reading a part as this fails unless it is text."""

    type: TextPart
    content: None = None


_read_turns = Decoder(list[_TextTurn]).decode
_read_text_parts = Decoder(list[list[_TextPart]]).decode


class OpenAiChat:
    """The `Format` of `api: openai-chat`."""

    api: Api = "openai-chat"
    call_paths: Sequence[str] = ("/v1/chat/completions",)
    count_paths: Sequence[str] = ()
    turns_key = "messages"
    image_tokens = IMAGE_TOKENS
    counted_tools: Collection[str] = ()

    def key_headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    def bounds(self, request: Json) -> RequestBounds:
        caps = [cap for name in CAP_FIELDS if name in request and (cap := positive(request, name))]
        bounds = RequestBounds(min(caps) if caps else None, tier=tier_of(request, "service_tier"))
        for name in CHOICES_FIELDS.intersection(request):
            bounds.choices = max(bounds.choices, positive(request, name) or 1)
        # Mistral's SDK leaves out a function's type.
        bounds.provider_tools = [
            tool_name(kind)
            for tool in objects(request.get("tools"))
            if (kind := tool.get("type")) not in ("function", "custom") and tool.keys() != {"function"}
        ]
        bounds.provider_tools += provider_features(request)
        match request.get("extra_body"):
            case {"google": {"cached_content": cached}}:
                bounds.refer_to(cached)
        messages = objects(request.get("messages"))
        for part in content_parts(messages):
            if part.get("type") == "image_url":
                image = part.get("image_url")
                bounds.add_image(image.get("url") if isinstance(image, dict) else image)
            elif part.get("type") == "input_audio":
                bounds.has_audio = True
            elif part.get("type") not in TEXT_PARTS:
                file = next(iter(objects([part.get("file")])), {})
                bounds.add_document(file.get("file_data"))
                bounds.refer_to(file.get("file_id"))
        for message in messages:
            if "audio" in message and isinstance(audio := message["audio"], dict):
                bounds.refer_to(audio.get("id"))
        return bounds

    def has_only_text(self, turns: bytes) -> bool:
        try:
            lists = [turn.content for turn in _read_turns(turns) if turn.content and _IS_LIST(turn.content)]
            _read_text_parts(b"[%b]" % b",".join(lists))
        except (ValueError, RecursionError):
            return False
        return True

    def outgoing(self, request: ModelRequest, model: Deployment, cap: int) -> Outgoing:
        body = {name: value for name, value in request.outline.items() if name not in ALL_CAP_FIELDS}
        usual_field = CAP_FIELDS[0] if _wants_new_cap_field(model) else CAP_FIELDS[1]
        body["model"] = model.info.provider_name
        body[model.provider.output_cap_field or usual_field] = cap
        if request.is_streamed:
            body["stream_options"] = _stream_options(request.outline) | {"include_usage": True}
        return Outgoing("/chat/completions", body)

    def counting(self, request: ModelRequest, model: Deployment) -> Outgoing:
        raise BrokerError(404, "no_such_route", "The chat format has no call that counts tokens.")

    def counting_of_call(self, request: ModelRequest, model: Deployment) -> Outgoing | None:
        return None

    def failure(self, reply: Json) -> Json | None:
        return failure_in(reply)

    def has_output(self, reply: Json) -> bool:
        return any(has_output(choice.get("message")) for choice in objects(reply.get("choices")))

    def usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usage")
        whole = counts(usage)
        if not (usage and (prompt := whole["prompt_tokens"])):
            return None
        of_input, of_output = counts(usage.get("prompt_tokens_details")), counts(usage.get("completion_tokens_details"))
        read = of_input["cached_tokens"] or max(map(whole.__getitem__, CACHE_HIT_FIELDS))
        written = of_input["cache_write_tokens"]
        long = written and min(count(usage, *LONG_WRITES), written)
        heard = min(of_input["audio_tokens"], max(prompt - read - written, 0))
        spoken, drawn = of_output["audio_tokens"], of_output["image_tokens"]
        # Some servers leave reasoning out of `completion_tokens`, and show it only in the total.
        output = max(whole["completion_tokens"], whole["total_tokens"] - prompt)
        return Usage(
            input=max(prompt - read - written - heard, 0),
            input_audio=heard,
            cache_read=read,
            cache_write=written - long,
            cache_write_1h=long,
            output=max(output - spoken - drawn, 0),
            output_audio=spoken,
            output_image=drawn,
            reasoning=of_output["reasoning_tokens"],
            cost=reported_cost(usage),
        )

    def tier(self, reply: Json) -> Tier:
        return tier_of(reply, "service_tier")

    def stored_ids(self, request: Json, reply: Json) -> list[str]:
        ids = []
        for choice in objects(reply.get("choices")):
            match choice:
                case {"message": {"audio": {"id": id}}} if id:
                    ids.append(str(id))
        return ids

    def assembler(self, request: Json, on_text: OnText | None) -> ChatAssembler:
        return ChatAssembler(bool(_stream_options(request).get("include_usage")), on_text)

    def error(self, error: BrokerError) -> Json:
        return error_body(error)

    def error_event(self, error: BrokerError) -> str:
        return f"event: error\ndata: {dumps(error_body(error))}\n\n"


def _wants_new_cap_field(model: Deployment) -> bool:
    return model.provider.cloud in ("azure", "bedrock") or bool(_WANTS_NEW_CAP_FIELD.match(model.endpoint.base_url))


def provider_features(request: Json) -> list[str]:
    if PROVIDER_FEATURES.keys().isdisjoint(request):
        return []
    return [tool for name, tool in PROVIDER_FEATURES.items() if name in request and request[name] not in (None, False)]


def error_body(error: BrokerError) -> Json:
    return {"error": {"message": error.detail, "type": error.code, "param": None, "code": error.code}}


def _stream_options(request: Json) -> Json:
    options = request.get("stream_options")
    return options if isinstance(options, dict) else {}
