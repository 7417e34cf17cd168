"""`/llm`: the meter, in each provider's own format, for task tokens and for ordinary keys."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from broker.doors.http import credential, error_response, read_json
from broker.errors import BrokerError
from broker.executor import Api
from broker.jsontext import dumps
from broker.meter import WIRES, Answer
from broker.meter.upstream import ProviderRefusal, Sink
from broker.meter.wire import Wire
from broker.scope import Scope
from broker.services import Services
from broker.tasks.run import CALL_GRACE_S
from broker.telemetry import traces

PATHS: dict[str, Api] = {"/llm/v1/chat/completions": "openai-chat", "/llm/v1/messages": "anthropic"}
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]

ModelCall = Callable[[Sink | None], Awaitable[Answer]]


def routes(services: Services, *, accept_keys: bool) -> list[Route]:
    return [Route(path, MeterDoor(services, WIRES[api], accept_keys), methods=["POST"]) for path, api in PATHS.items()]


class MeterDoor:
    def __init__(self, services: Services, wire: Wire, accept_keys: bool) -> None:
        self._services, self._wire, self._accept_keys = services, wire, accept_keys

    async def __call__(self, asgi: AsgiScope, receive: Receive, send: Send) -> None:
        try:
            call, streamed = await self._prepare(Request(asgi, receive))
            if streamed:
                await self._stream(call, receive, send)
                return
            response = Response((await call(None)).unsent, media_type="application/json")
        except ProviderRefusal as refusal:
            response = error_response(refusal, refusal.body)
        except BrokerError as error:
            response = error_response(error, dumps(self._wire.error(error)))
        await response(asgi, receive, send)

    async def _prepare(self, request: Request) -> tuple[ModelCall, bool]:
        services, api, headers = self._services, self._wire.api, request.headers
        token = credential(headers)
        if services.plant.run_for(token):
            body = await read_json(request)
            # The task may have stopped while the body was on its way.
            if run := services.plant.run_for(token):
                return partial(run.serve_model, api, body, headers), bool(body.get("stream"))
        caller = await services.authority.authenticate(token if self._accept_keys else "")
        scope = Scope.of_caller(services.live, caller, headers.get("broker-team"))
        scope.trace = traces.from_headers(headers)
        body = await read_json(request)
        model = services.meter.find(body.get("model"))
        call: ModelCall = lambda sink: services.meter.call(scope, model, api, body, headers=headers, sink=sink)  # noqa: E731
        return call, bool(body.get("stream"))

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
            await sink(f"event: error\ndata: {dumps(self._wire.error(error))}\n\n".encode(), more=False)
        else:
            raise error


async def _cancel_on_hang_up(receive: Receive, calling: asyncio.Future[Answer]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    await asyncio.sleep(CALL_GRACE_S)
    calling.cancel()
