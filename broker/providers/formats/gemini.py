"""Gemini. Its path names the model and asks for a stream. Inside the broker, `model` and `stream` in the request do."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from broker.errors import BrokerError
from broker.executor import Api, Json
from broker.providers.deployments import Deployment
from broker.providers.formats.base import (
    Assembler,
    OnText,
    RequestBounds,
    count,
    error_in,
    has_any,
    objects,
    positive,
    tool_name,
)
from broker.providers.prices import Tier, Usage
from broker.providers.request import ModelRequest, Outgoing
from broker.util.jsontext import dumps, loads

MODEL_PATHS = ("/v1beta/models/{model:path}", "/v1/models/{model:path}")
CALLER_RUN_TOOLS = ("functionDeclarations", "computerUse")
SEARCH_TOOLS = ("googleSearch", "googleSearchRetrieval")
TRAFFIC_TIERS = {"ON_DEMAND": "standard", "ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority"}
STATUSES = {
    401: "UNAUTHENTICATED",
    402: "FAILED_PRECONDITION",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
}
_SNAKE = re.compile(r"_([a-z])")
_CAMEL = re.compile(r"(?=[A-Z])")
MEDIA_KEYS = (b'"inlineData"', b'"inline_data"', b'"fileData"', b'"file_data"')


class Gemini:
    """The `Format` of `api: gemini`."""

    api: Api = "gemini"
    call_paths: Sequence[str] = [m + end for m in MODEL_PATHS for end in (":generateContent", ":streamGenerateContent")]
    count_paths: Sequence[str] = [m + ":countTokens" for m in MODEL_PATHS]
    turns_key = "contents"
    image_tokens = 8_000
    counted_tools: Collection[str] = ("web_search",)

    def key_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def bounds(self, request: Json) -> RequestBounds:
        request = fields_of(request)
        config = fields_of(request.get("generationConfig"))
        bounds = RequestBounds(
            cap=positive(config, "maxOutputTokens"),
            thinking_budget=count(fields_of(config.get("thinkingConfig")), "thinkingBudget"),
            choices=positive(config, "candidateCount") or 1,
            tier=_tier(request),
        )
        bounds.provider_tools = [
            "web_search" if name in SEARCH_TOOLS else tool_name(_CAMEL.sub("_", name).lower())
            for tool in each(request.get("tools"))
            for name, value in tool.items()
            if value is not None and name not in CALLER_RUN_TOOLS
        ]
        for tool in each(request.get("tools")):
            bounds.refer_to(fields_of(tool.get("fileSearch")).get("fileSearchStoreNames"))
        bounds.refer_to(request.get("cachedContent"))
        for part in _parts(each(request.get("contents")) + each(request.get("systemInstruction"))):
            inline = fields_of(part.get("inlineData"))
            if str(inline.get("mimeType")).startswith("image/"):
                bounds.add_image(inline.get("data"))
            elif str(inline.get("mimeType")).startswith("audio/"):
                bounds.has_audio = True
            elif inline and not str(inline.get("mimeType")).startswith("text/"):
                bounds.add_document(inline.get("data"))
                bounds.has_audio = bounds.has_audio or inline.get("mimeType") != "application/pdf"
            bounds.refer_to(fields_of(part.get("fileData")).get("fileUri"))
        if inner := fields_of(request.get("generateContentRequest")):
            bounds.stored_ids += self.bounds(inner | {"generateContentRequest": None}).stored_ids
        return bounds

    def has_only_text(self, turns: bytes) -> bool:
        return not has_any(turns, MEDIA_KEYS)

    def outgoing(self, request: ModelRequest, model: Deployment, cap: int) -> Outgoing:
        body = fields_of(request.outline)
        if body.get("tools"):
            body["tools"] = each(body["tools"])
        body["generationConfig"] = fields_of(body.get("generationConfig")) | {"maxOutputTokens": cap}
        return _to(model, "streamGenerateContent?alt=sse" if request.is_streamed else "generateContent", body)

    def counting(self, request: ModelRequest, model: Deployment) -> Outgoing:
        body = fields_of(request.outline)
        if inner := fields_of(body.get("generateContentRequest")):
            body["generateContentRequest"] = inner | {"model": f"models/{model.info.provider_name}"}
        return _to(model, "countTokens", body)

    def counting_of_call(self, request: ModelRequest, model: Deployment) -> Outgoing | None:
        whole = {name: value for name, value in fields_of(request.outline).items() if name != "stream"}
        return _to(
            model, "countTokens", {"generateContentRequest": whole | {"model": f"models/{model.info.provider_name}"}}
        )

    def failure(self, reply: Json) -> Json | None:
        return error_in(reply)

    def has_output(self, reply: Json) -> bool:
        return any(fields_of(candidate.get("content")).get("parts") for candidate in objects(reply.get("candidates")))

    def usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usageMetadata")
        prompt = count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount")
        output = count(usage, "candidatesTokenCount") + count(usage, "thoughtsTokenCount")
        if not isinstance(usage, dict) or not prompt + output:
            return None

        def of(details: str, modality: str) -> int:
            return sum(count(d, "tokenCount") for d in objects(usage.get(details)) if d.get("modality") == modality)

        read = count(usage, "cachedContentTokenCount")
        heard = max(of("promptTokensDetails", "AUDIO") - of("cacheTokensDetails", "AUDIO"), 0)
        spoken, drawn = of("candidatesTokensDetails", "AUDIO"), of("candidatesTokensDetails", "IMAGE")
        groundings = objects([candidate.get("groundingMetadata") for candidate in objects(reply.get("candidates"))])
        searches = sum(len(grounding.get("webSearchQueries") or ()) for grounding in groundings)
        return Usage(
            input=max(prompt - read - heard, 0),
            input_audio=heard,
            cache_read=read,
            output=max(output - spoken - drawn, 0),
            output_audio=spoken,
            output_image=drawn,
            reasoning=count(usage, "thoughtsTokenCount"),
            tool_uses={"web_search": searches} if searches else {},
        )

    def tier(self, reply: Json) -> Tier:
        return _tier(fields_of(reply.get("usageMetadata")))

    def stored_ids(self, request: Json, reply: Json) -> list[str]:
        return []

    def assembler(self, request: Json, on_text: OnText | None) -> "ContentAssembler":
        return ContentAssembler(on_text)

    def error(self, error: BrokerError) -> Json:
        status = STATUSES.get(error.status, "UNAVAILABLE" if error.status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": error.status, "message": error.detail, "status": status, "reason": error.code}}

    def error_event(self, error: BrokerError) -> str:
        return f"data: {dumps(self.error(error))}\n\n"


def fields_of(value: Any) -> Json:
    """The API takes each field's name in snake_case too, so a limit or a tool could hide under either."""
    if not isinstance(value, dict):
        return {}
    return {_SNAKE.sub(lambda m: m[1].upper(), name) if "_" in name else name: v for name, v in value.items()}


def each(value: Any) -> list[Json]:
    """The API takes one object in place of a list."""
    return [fields_of(item) for item in objects([value] if isinstance(value, dict) else value)]


def _parts(holders: list[Json]) -> Iterator[Json]:
    for holder in holders:
        for part in each(holder.get("parts")):
            yield part
            yield from _parts(each(part.get("functionResponse")))


def _tier(source: Json) -> Tier:
    """Vertex names the tier that served a call as its `trafficType`."""
    tier = source.get("serviceTier") or TRAFFIC_TIERS.get(str(source.get("trafficType")))
    return {"service_tier": tier[:32].lower().removeprefix("service_tier_")} if isinstance(tier, str) else {}


def _to(model: Deployment, method: str, body: Json) -> Outgoing:
    sent = {name: value for name, value in body.items() if name not in ("model", "stream")}
    return Outgoing(f"/v1beta/models/{quote(model.info.provider_name)}:{method}", sent)


class ContentAssembler(Assembler):
    """The `Assembler` of its streams."""

    def __init__(self, on_text: OnText | None) -> None:
        self._on_text = on_text
        self._reply: Json = {}
        self._usage: Json = {}
        self._candidates: dict[int, Json] = {}
        self._parts: dict[int, list[Json]] = {}

    def feed(self, data: bytes) -> bool:
        chunk = loads(data)
        self._reply |= chunk
        self.failure = error_in(chunk)
        # Counts are running totals, and a later chunk may leave some out.
        self._usage |= chunk.get("usageMetadata") or {}
        for candidate in objects(chunk.get("candidates")):
            index, parts = candidate.get("index", 0), objects((candidate.get("content") or {}).get("parts"))
            self._candidates.setdefault(index, {}).update(candidate)
            self._parts.setdefault(index, []).extend(parts)
            self.has_output = self.has_output or bool(parts)
            for part in parts:
                if self._on_text and not index and part.get("text") and not part.get("thought"):
                    self._on_text(part["text"])
        # The stream has no closing event.
        ended = bool(self._candidates) and all(c.get("finishReason") for c in self._candidates.values())
        self.finished = self.finished or ended or bool((chunk.get("promptFeedback") or {}).get("blockReason"))
        return True

    def reply(self) -> Json:
        candidates = [
            candidate | {"content": {"role": "model", "parts": _joined(self._parts[index])}}
            for index, candidate in self._candidates.items()
        ]
        return self._reply | {"candidates": candidates, "usageMetadata": self._usage}


def _joined(parts: list[Json]) -> list[Json]:
    """A part with a signature has to go back to the provider as it came."""
    whole: list[Json] = []
    for part in parts:
        last = whole[-1] if whole else {}
        is_plain = "text" in part and part.keys() <= {"text", "thought"}
        if is_plain and last.keys() == part.keys() and last.get("thought") == part.get("thought"):
            last["text"] += part["text"]
        else:
            whole.append(dict(part))
    return whole
