"""The way in to a JSON-RPC API that an official SDK serves. An SDK is slow to import, so its first caller does."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib import import_module

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker.api import bodies
from broker.api.context import RequestContext
from broker.api.http import credential, error_response
from broker.errors import BrokerError
from broker.executor import Json
from broker.services import Services
from broker.util.jsontext import dumps, encode

REFUSED = -32000


class SdkEndpoint:
    """`module` has a coroutine `start(services)` that returns the SDK's ASGI app."""

    def __init__(self, services: Services, module: str) -> None:
        self._services, self._module = services, module
        self._app: Awaitable[ASGIApp] | None = None

    def check(self, request: Request) -> None:
        """Raises `BrokerError` for a request that this API does not take."""

    def refuse(self, request: Request, error: BrokerError) -> Response:
        fault = {"code": REFUSED, "message": error.detail, "data": {"code": error.code, "status": error.status}}
        return error_response(error, dumps({"jsonrpc": "2.0", "id": None, "error": fault}))

    def archive_at(self, message: Json) -> object:
        """What the message has where this API takes a task's archive."""

    def set_aside(self, message: Json) -> object:
        """Takes the bulk out of a large message, for the handler to find as `context.body`.

        An SDK parses on the event loop, and keeps all that it was given until the call has been answered.
        """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, context = Request(scope, receive), None
        try:
            self.check(request)
            caller = await self._services.authority.authenticate(credential(request.headers))
            context = RequestContext(self._services, caller, request)
            unread: list[Message] = [{"type": "http.request", "body": await self._read(context)}]
        except BrokerError as error:
            await self.refuse(request, error)(scope, receive, send)
        else:
            await self._serve(context, unread, receive, send)
        finally:
            if context:
                await context.drop_body()

    async def _read(self, context: RequestContext) -> bytes:
        if isinstance(body := await bodies.receive(context.request), bytes):
            return body
        context.large_body = body
        message = await body.parse(self.archive_at)
        context.body = await asyncio.to_thread(self.set_aside, message)
        rest = await asyncio.to_thread(encode, message)
        if context.body is None:
            await context.drop_body()
        return rest

    async def _serve(self, context: RequestContext, unread: list[Message], receive: Receive, send: Send) -> None:
        is_answered = False

        async def replay() -> Message:
            message = unread.pop() if unread else await receive()
            context.has_hung_up |= message["type"] == "http.disconnect" and not is_answered
            return message

        async def relay(message: Message) -> None:
            nonlocal is_answered
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        self._app = self._app or asyncio.create_task(self._load())
        app = await asyncio.shield(self._app)
        await app({**context.request.scope, "context": context}, replay, relay)

    async def _load(self) -> ASGIApp:
        start: Callable[[Services], Awaitable[ASGIApp]] = (await asyncio.to_thread(import_module, self._module)).start
        return await start(self._services)
