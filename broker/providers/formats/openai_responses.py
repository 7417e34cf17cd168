"""OpenAI Responses."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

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
    reported_cost,
    tier_of,
    tool_name,
)
from broker.providers.formats.openai_chat import IMAGE_TOKENS, error_body, provider_features
from broker.providers.prices import Tier, Usage
from broker.providers.request import ModelRequest, Outgoing
from broker.util.jsontext import dumps, loads

CALLER_RUN_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch", "computer", "computer_use")
CALLS = {f"{tool}_call": tool for tool in ("file_search", "code_interpreter", "image_generation", "mcp", "shell")}
COUNTED_FIELDS = (
    "input",
    "instructions",
    "tools",
    "tool_choice",
    "reasoning",
    "text",
    "previous_response_id",
    "conversation",
)
# Pro mode has several workers go over the input, each with instructions of its own.
PRO_PASSES = 3
PRO_TOKENS = 2000
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
NOT_TEXT = (
    *(b'"input_image"', b'"computer_screenshot"', b'"input_audio"', b'"input_file"', b'"input_video"'),
    *(b'"id"', b'"file_id"', b'"tools"'),
)


class OpenAiResponses:
    """The `Format` of `api: openai-responses`."""

    api: Api = "openai-responses"
    call_paths: Sequence[str] = ("/v1/responses",)
    count_paths: Sequence[str] = ("/v1/responses/input_tokens",)
    turns_key = "input"
    image_tokens = IMAGE_TOKENS
    counted_tools: Collection[str] = ("web_search", *CALLS.values())

    def key_headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    def bounds(self, request: Json) -> RequestBounds:
        if request.get("background"):
            detail = "A background response ends where the meter cannot see it. Remove `background`, or submit a task."
            raise BrokerError(400, "invalid_request", detail)
        bounds = RequestBounds(positive(request, "max_output_tokens"), tier=tier_of(request, "service_tier"))
        bounds.provider_tools = provider_features(request)
        if isinstance(reasoning := request.get("reasoning"), dict) and reasoning.get("mode") == "pro":
            bounds.passes, bounds.added_tokens = PRO_PASSES, PRO_TOKENS
        bounds.passes += bool(request.get("context_management"))
        for tool in _provider_tools(request):
            bounds.provider_tools.append(tool_name(tool.get("type")))
            container = tool.get("container") or tool.get("environment")
            inner = container if isinstance(container, dict) else {"container_id": container}
            bounds.refer_to(inner.get("container_id"), inner.get("file_ids"), tool.get("vector_store_ids"))
        bounds.refer_to(request.get("previous_response_id"))
        for stored in (request.get("conversation"), request.get("prompt")):
            bounds.refer_to(stored.get("id") if isinstance(stored, dict) else stored)
        for item in objects(request.get("input")):
            if _is_reference(item):
                bounds.refer_to(item.get("id"))
            output = item.get("output")
            for part in objects(item.get("content")) + objects([output] if isinstance(output, dict) else output):
                bounds.refer_to(part.get("file_id"))
                if part.get("type") in ("input_image", "computer_screenshot"):
                    bounds.add_image(part.get("image_url"))
                elif part.get("type") == "input_audio":
                    bounds.has_audio = True
                elif part.get("type") in ("input_file", "input_video"):
                    bounds.add_document(part.get("file_data"))
        return bounds

    def has_only_text(self, turns: bytes) -> bool:
        return not has_any(turns, NOT_TEXT)

    def outgoing(self, request: ModelRequest, model: Deployment, cap: int) -> Outgoing:
        body = request.outline | {"model": model.info.provider_name, "max_output_tokens": cap}
        if request.bounds.provider_tools:
            uses = model.config.max_tool_uses
            body["max_tool_calls"] = min(positive(body, "max_tool_calls") or uses, uses)
        return Outgoing("/responses", body)

    def counting(self, request: ModelRequest, model: Deployment) -> Outgoing:
        return Outgoing("/responses/input_tokens", request.outline | {"model": model.info.provider_name})

    def counting_of_call(self, request: ModelRequest, model: Deployment) -> Outgoing | None:
        if request.outline.get("prompt"):
            return None
        body = {name: request.outline[name] for name in COUNTED_FIELDS if name in request.outline}
        return Outgoing("/responses/input_tokens", body | {"model": model.info.provider_name})

    def failure(self, reply: Json) -> Json | None:
        return _failure(reply)

    def has_output(self, reply: Json) -> bool:
        return bool(reply.get("output"))

    def usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usage")
        prompt, output = count(usage, "input_tokens"), count(usage, "output_tokens")
        if not prompt + output:
            return None
        read = count(usage, "input_tokens_details", "cached_tokens")
        written = count(usage, "input_tokens_details", "cache_write_tokens")
        long = min(count(usage, "input_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens"), written)
        items = objects(reply.get("output"))
        uses = Counter(CALLS[item["type"]] for item in items if item.get("type") in CALLS)
        uses["web_search"] = count(reply, "tool_usage", "web_search", "num_requests") or sum(map(_is_search, items))
        return Usage(
            input=max(prompt - read - written, 0),
            cache_read=read,
            cache_write=written - long,
            cache_write_1h=long,
            output=output,
            reasoning=count(usage, "output_tokens_details", "reasoning_tokens"),
            tool_uses=+uses,
            cost=reported_cost(usage),
        )

    def tier(self, reply: Json) -> Tier:
        return tier_of(reply, "service_tier")

    def stored_ids(self, request: Json, reply: Json) -> list[str]:
        items = objects(reply.get("output"))
        kept = [] if request.get("store") is False else [holder.get("id") for holder in (reply, *items)]
        return [id for id in (*kept, *(item.get("container_id") for item in items)) if isinstance(id, str)]

    def assembler(self, request: Json, on_text: OnText | None) -> "ResponseAssembler":
        return ResponseAssembler(on_text)

    def error(self, error: BrokerError) -> Json:
        return error_body(error)

    def error_event(self, error: BrokerError) -> str:
        event = error_body(error) | {"type": "error", "code": error.code, "message": error.detail}
        return f"event: error\ndata: {dumps(event)}\n\n"


def _failure(response: Json) -> Json | None:
    if (status := response.get("status")) in ("failed", "cancelled"):
        return error_in(response) or {"message": f"The response has the status {status!r}, and no reason."}
    return error_in(response)


def _provider_tools(request: Json) -> Iterator[Json]:
    """Tools are declared in the request, in items of its input, and inside namespaces."""
    pending = [tool for holder in (request, *objects(request.get("input"))) for tool in objects(holder.get("tools"))]
    for tool in pending:
        pending += objects(tool.get("tools"))
        environment = tool.get("environment")
        is_local = environment is None or (isinstance(environment, dict) and environment.get("type") == "local")
        name = tool_name(tool.get("type") or "function")
        if not (name in CALLER_RUN_TOOLS or (name == "shell" and is_local) or tool.get("execution") == "client"):
            yield tool


def _is_reference(item: Json) -> bool:
    """Whether the provider fills the item in from what it has stored."""
    kind = item.get("type")
    if kind == "reasoning":
        # DeepSeek and local servers give reasoning as plain `content`.
        return not (item.get("encrypted_content") or item.get("content"))
    is_whole = any(item.get(field) is not None for field in ("content", "call_id", "encrypted_content", "tools"))
    return kind == "item_reference" or not is_whole


def _is_search(item: Json) -> bool:
    action = item.get("action")
    return item.get("type") == "web_search_call" and (not isinstance(action, dict) or action.get("type") == "search")


class ResponseAssembler(Assembler):
    """The `Assembler` of its streams."""

    def __init__(self, on_text: OnText | None) -> None:
        self._on_text = on_text
        self._response: Json = {}
        self._items: list[Json] = []
        self._unfinished: list[str] = []

    def feed(self, data: bytes) -> bool:
        if data == b"[DONE]":
            return True
        event = loads(data)
        kind = event.get("type")
        if isinstance(delta := event.get("delta"), str):
            self._unfinished.append(delta)
            self.has_output = True
            if self._on_text and kind == "response.output_text.delta":
                self._on_text(delta)
        elif kind == "response.output_item.added":
            self.has_output = True
        elif kind == "response.output_item.done":
            self.has_output = True
            self._items.append(event["item"])
            self._unfinished = []
        elif kind == "error" or event.get("error"):
            self.failure = self._response["error"] = error_in(event) or event
        elif isinstance(event.get("response"), dict):
            self._response |= event["response"]
            self.finished = self.finished or kind in LAST_EVENTS
            self.failure = _failure(self._response)
        return True

    def reply(self) -> Json:
        text = [{"type": "output_text", "text": "".join(self._unfinished)}]
        cut = [{"type": "message", "role": "assistant", "status": "incomplete", "content": text}]
        output = self._response.get("output") or self._items + cut * bool(self._unfinished)
        # A client runs a call that was streamed even if the last event leaves it out, so policy has to see it.
        listed = [(item.get("type"), item.get("call_id")) for item in objects(output)]
        unlisted = [item for item in self._items if "call_id" in item and (item["type"], item["call_id"]) not in listed]
        return self._response | {"output": output + unlisted}
