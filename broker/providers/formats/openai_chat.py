"""OpenAI Chat Completions, which many other servers speak too."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import orjson

from broker.errors import BrokerError
from broker.executor import Api, Json
from broker.providers.deployments import Deployment
from broker.providers.formats.base import (
    OnText,
    RequestBounds,
    content_parts,
    count,
    objects,
    positive,
    tier_of,
    tool_name,
)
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
}
CAP_FIELDS = ("max_completion_tokens", "max_tokens")
# OpenAI's newer models refuse `max_tokens`, while other servers may ignore its successor and so run uncapped.
_WANTS_NEW_CAP_FIELD = re.compile(r"https://[^/]*\.(openai|azure)\.com(/|$)")
_WHOLE_VALUES = ("role", "id", "type", "finish_reason")


class OpenAiChat:
    """The `Format` of `api: openai-chat`."""

    api: Api = "openai-chat"
    vendor = "openai"
    call_paths: Sequence[str] = ("/v1/chat/completions",)
    count_paths: Sequence[str] = ()
    turns_key = "messages"
    image_tokens = IMAGE_TOKENS
    counted_tools: Collection[str] = ()

    def key_headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    def bounds(self, request: Json) -> RequestBounds:
        caps = [cap for name in CAP_FIELDS if (cap := positive(request, name))]
        bounds = RequestBounds(min(caps, default=None), tier=tier_of(request, "service_tier"))
        bounds.choices = max(positive(request, "n") or 1, positive(request, "best_of") or 1)
        kinds = (tool.get("type") for tool in objects(request.get("tools")))
        bounds.provider_tools = [tool_name(kind) for kind in kinds if kind not in ("function", "custom")]
        bounds.provider_tools += [tool for name, tool in PROVIDER_FEATURES.items() if request.get(name) is not None]
        for part in content_parts(request.get("messages")):
            if part.get("type") == "image_url":
                image = part.get("image_url")
                bounds.add_image(image.get("url") if isinstance(image, dict) else image)
            elif part.get("type") not in ("text", "refusal"):
                bounds.has_unseen_input = True
                bounds.refer_to(*(file.get("file_id") for file in objects([part.get("file")])))
        for message in objects(request.get("messages")):
            if isinstance(audio := message.get("audio"), dict):
                bounds.refer_to(audio.get("id"))
        return bounds

    def outgoing(self, request: ModelRequest, model: Deployment, cap: int) -> Outgoing:
        body = {name: value for name, value in request.body.items() if name not in CAP_FIELDS}
        usual_field = CAP_FIELDS[0] if _WANTS_NEW_CAP_FIELD.match(model.provider.base_url) else CAP_FIELDS[1]
        body["model"] = model.info.provider_name
        body[model.provider.output_cap_field or usual_field] = cap
        if request.is_streamed:
            body["stream_options"] = _stream_options(request.body) | {"include_usage": True}
        return Outgoing("/chat/completions", body)

    def counting(self, request: ModelRequest, model: Deployment) -> Outgoing:
        raise BrokerError(404, "no_such_route", "The chat format has no call that counts tokens.")

    def usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usage")
        prompt = count(usage, "prompt_tokens")
        if not prompt:
            return None
        read = count(usage, "prompt_tokens_details", "cached_tokens")
        written = count(usage, "prompt_tokens_details", "cache_write_tokens")
        heard = min(count(usage, "prompt_tokens_details", "audio_tokens"), max(prompt - read - written, 0))
        spoken = count(usage, "completion_tokens_details", "audio_tokens")
        drawn = count(usage, "completion_tokens_details", "image_tokens")
        # Some servers leave reasoning out of `completion_tokens`, and show it only in the total.
        output = max(count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt)
        return Usage(
            input=max(prompt - read - written - heard, 0),
            input_audio=heard,
            cache_read=read,
            cache_write=written,
            output=max(output - spoken - drawn, 0),
            output_audio=spoken,
            output_image=drawn,
            reasoning=count(usage, "completion_tokens_details", "reasoning_tokens"),
        )

    def tier(self, reply: Json) -> Tier:
        return tier_of(reply, "service_tier")

    def stored_ids(self, request: Json, reply: Json) -> list[str]:
        messages = objects([choice.get("message") for choice in objects(reply.get("choices"))])
        return [str(audio["id"]) for audio in objects([m.get("audio") for m in messages]) if audio.get("id")]

    def assembler(self, request: Json, on_text: OnText | None) -> "ChatAssembler":
        return ChatAssembler(bool(_stream_options(request).get("include_usage")), on_text)

    def error(self, error: BrokerError) -> Json:
        return error_body(error)

    def error_event(self, error: BrokerError) -> str:
        return f"event: error\ndata: {dumps(error_body(error))}\n\n"


def error_body(error: BrokerError) -> Json:
    return {"error": {"message": error.detail, "type": error.code, "param": None, "code": error.code}}


def _stream_options(request: Json) -> Json:
    options = request.get("stream_options")
    return options if isinstance(options, dict) else {}


class ChatAssembler:
    """The `Assembler` of its streams."""

    def __init__(self, wants_usage: bool, on_text: OnText | None) -> None:
        self._on_text = on_text
        self.finished = False
        self._wants_usage = wants_usage
        self._chunks: list[Json] = []

    def feed(self, data: bytes) -> bool:
        if data == b"[DONE]":
            self.finished = True
            return True
        chunk = orjson.loads(data)
        self._chunks.append(chunk)
        if self._on_text:
            for choice in objects(chunk.get("choices")):
                text = (choice.get("delta") or {}).get("content")
                if text and isinstance(text, str) and not choice.get("index"):
                    self._on_text(text)
        # A caller that did not ask for the usage chunk may stumble on its empty `choices`.
        return self._wants_usage or bool(chunk.get("choices")) or not chunk.get("usage")

    def reply(self) -> Json:
        reply: Json = {}
        choices: dict[int, Json] = {}
        for chunk in self._chunks:
            reply.update((name, value) for name, value in chunk.items() if value is not None)
            for part in objects(chunk.get("choices")):
                choice = choices.setdefault(part.get("index", 0), {"index": part.get("index", 0), "message": {}})
                _merge(choice["message"], part.get("delta") or {})
                choice["finish_reason"] = part.get("finish_reason") or choice.get("finish_reason")
        for choice in choices.values():
            for call in choice["message"].get("tool_calls", ()):
                call.pop("index", None)
        return reply | {"object": "chat.completion", "choices": list(choices.values())}


def _merge(whole: Json, delta: Json) -> None:
    for name, value in delta.items():
        known: Any = whole.get(name)
        if isinstance(value, dict):
            whole[name] = known = known or {}
            _merge(known, value)
        elif name == "tool_calls":
            for call in objects(value):
                calls = whole.setdefault(name, [])
                same = next((c for c in calls if "index" in call and c.get("index") == call["index"]), None)
                if same is None:
                    calls.append(same := {})
                _merge(same, call)
        elif isinstance(value, str | list) and known and name not in _WHOLE_VALUES:
            whole[name] += value
        elif value is not None and not known:
            whole[name] = value
