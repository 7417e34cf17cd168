"""`/llm`: the meter, in each provider's own format, for task tokens and for ordinary keys."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated
from urllib.parse import unquote

from pydantic import Field, TypeAdapter, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from broker.api.http import credential, error_response, read_json
from broker.errors import BrokerError, describe
from broker.executor import Api, Json
from broker.meter import FORMATS, Answer
from broker.meter.send import ProviderRefusal, Sink
from broker.providers.formats.base import Format
from broker.providers.listing import listing
from broker.schemas import Name, ShortText
from broker.scope import CallScope
from broker.services import Services
from broker.tasks.channel import CALL_GRACE_S, AgentChannel
from broker.telemetry import traces
from broker.util.jsontext import dumps, encode

GEMINI = "/llm/v1beta/models"
GEMINI_V1 = "/llm/v1/models"
CALLS: dict[str, Api] = {
    "/llm/v1/chat/completions": "openai-chat",
    "/llm/v1/responses": "openai-responses",
    "/llm/v1/messages": "anthropic",
    GEMINI + "/{model:path}:generateContent": "gemini",
    GEMINI + "/{model:path}:streamGenerateContent": "gemini",
    GEMINI_V1 + "/{model:path}:generateContent": "gemini",
    GEMINI_V1 + "/{model:path}:streamGenerateContent": "gemini",
}
COUNTS: dict[str, Api] = {
    "/llm/v1/responses/input_tokens": "openai-responses",
    "/llm/v1/messages/count_tokens": "anthropic",
    GEMINI + "/{model:path}:countTokens": "gemini",
    GEMINI_V1 + "/{model:path}:countTokens": "gemini",
}
LISTS: dict[str, Api] = {
    "/llm/v1/models": "openai-chat",
    "/llm/v1/models/{model:path}": "openai-chat",
    GEMINI: "gemini",
    GEMINI + "/{model:path}": "gemini",
}
SDK_HEADERS: dict[str, Api] = {"x-goog-api-key": "gemini", "anthropic-version": "anthropic"}
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]

ModelCall = Callable[[Sink | None], Awaitable[Answer]]
_LABELS = TypeAdapter(Annotated[dict[Name, ShortText], Field(max_length=16)])


def routes(services: Services, *, accept_keys: bool) -> list[Route]:
    kinds = ((CallRoute, "POST", CALLS), (CountRoute, "POST", COUNTS), (ListRoute, "GET", LISTS))
    return [
        Route(path, endpoint(services, FORMATS[api], accept_keys), methods=[method])
        for endpoint, method, paths in kinds
        for path, api in paths.items()
    ]


class MeterRoute:
    def __init__(self, services: Services, wire: Format, accept_keys: bool) -> None:
        self._services, self._wire, self._accept_keys = services, wire, accept_keys

    async def __call__(self, asgi: AsgiScope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._answer(Request(asgi, receive, send), send)
            if reply is None:
                return
            response = Response(reply, media_type="application/json")
        except ProviderRefusal as refusal:
            response = error_response(refusal, refusal.body)
        except BrokerError as error:
            response = error_response(error, dumps(self._wire.error(error)))
        await response(asgi, receive, send)

    async def _answer(self, request: Request, send: Send) -> bytes | None:
        """Returns None if it has streamed the answer itself."""
        raise NotImplementedError

    async def _open(self, request: Request) -> tuple[CallScope, AgentChannel | None, Json]:
        """Who is calling, and with what. No body is read for a stranger."""
        services, headers = self._services, request.headers
        token = credential(headers) or headers.get("x-goog-api-key", "")
        if services.plant.channel_for(token):
            body = await self._body(request)
            # The task may have stopped while the body was on its way.
            if channel := services.plant.channel_for(token):
                return channel.scope, channel, body
        caller = await services.authority.authenticate(token if self._accept_keys else "")
        scope = CallScope.of_caller(services.live, caller, headers.get("broker-team"))
        scope.trace = traces.from_headers(headers)
        if labels := headers.get("broker-labels"):
            scope.labels = _labels(labels)
        return scope, None, await self._body(request)

    async def _body(self, request: Request) -> Json:
        body = await read_json(request, from_agent=True) if request.method == "POST" else {}
        if self._wire.api == "gemini":
            streamed = request.scope["path"].endswith(":streamGenerateContent")
            if streamed and request.query_params.get("alt") != "sse":
                raise BrokerError(400, "invalid_request", "Streams are served as events. Add `?alt=sse`.")
            body.update(model=request.path_params.get("model"), stream=streamed)
        return body


def _labels(header: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in header.split(",") if pair.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise BrokerError(400, "invalid_request", "Write Broker-Labels as `key=value, other=value`.")
    try:
        return _LABELS.validate_python({key.strip(): unquote(value.strip()) for key, _, value in pairs})
    except ValidationError as error:
        raise BrokerError(400, "invalid_request", describe(error, "Broker-Labels")) from None


class CountRoute(MeterRoute):
    async def _answer(self, request: Request, send: Send) -> bytes:
        scope, channel, body = await self._open(request)
        model = (channel.find_model if channel else self._services.meter.find)(body.get("model"))
        return await self._services.meter.count_tokens(scope, model, self._wire.api, body, request.headers)


class ListRoute(MeterRoute):
    async def _answer(self, request: Request, send: Send) -> bytes:
        scope, _, _ = await self._open(request)
        # Three vendors list models at one path, and only the headers tell their SDKs apart.
        api = next((api for header, api in SDK_HEADERS.items() if header in request.headers), self._wire.api)
        return encode(listing(self._services.meter.offered(scope), api, request.path_params.get("model")))


class CallRoute(MeterRoute):
    async def _answer(self, request: Request, send: Send) -> bytes | None:
        scope, channel, body = await self._open(request)
        meter, api, headers = self._services.meter, self._wire.api, request.headers

        def call(sink: Sink | None) -> Awaitable[Answer]:
            if channel:
                return channel.serve_model(api, body, headers, sink)
            return meter.call(scope, meter.find(body.get("model")), api, body, headers=headers, sink=sink)

        if not body.get("stream"):
            return (await call(None)).unsent
        await self._stream(call, request.receive, send)
        return None

    async def _stream(self, call: ModelCall, receive: Receive, send: Send) -> None:
        started = False

        async def sink(chunk: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            await send({"type": "http.response.body", "body": chunk, "more_body": more})

        calling = asyncio.ensure_future(call(sink))
        watcher = asyncio.create_task(_cancel_on_hang_up(receive, calling))
        try:
            await asyncio.wait([calling])
        finally:
            watcher.cancel()
            calling.cancel()
        error = (
            BrokerError(409, "call_broken_off", "The call was broken off.")
            if calling.cancelled()
            else calling.exception()
        )
        if error is None:
            await sink(calling.result().unsent, more=False)
        elif started and isinstance(error, BrokerError):
            await sink(self._error_event(error).encode(), more=False)
        else:
            raise error

    def _error_event(self, error: BrokerError) -> str:
        body = self._wire.error(error)
        if self._wire.api == "gemini":
            return f"data: {dumps(body)}\n\n"
        if self._wire.api == "openai-responses":
            body |= {"type": "error", "code": error.code, "message": error.detail}
        return f"event: error\ndata: {dumps(body)}\n\n"


async def _cancel_on_hang_up(receive: Receive, calling: asyncio.Future[Answer]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    await asyncio.sleep(CALL_GRACE_S)
    calling.cancel()
