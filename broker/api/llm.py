"""`/llm`: the meter, in each provider's own format, for task tokens and for ordinary keys."""

import asyncio
from functools import cached_property, partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from broker.api.http import at_its_pace, error_response, read_body
from broker.api.llm_callers import CallRequest, caller_scope, hang_up, patience_s, stated_wait_s, token_of
from broker.errors import BrokerError
from broker.executor import Api
from broker.meter import Answer, Meter
from broker.meter.errors import ProviderRefusal
from broker.providers.formats import FORMATS
from broker.providers.formats.base import Format
from broker.providers.formats.embeddings import EMBEDDINGS
from broker.providers.formats.tool_calls.openai_responses import answer_withheld_calls
from broker.providers.listing import listing
from broker.providers.request import ModelRequest
from broker.scope import CallScope
from broker.services.authority import NO_CREDENTIAL, Authority
from broker.sessions.headers import is_claude_code
from broker.sessions.kept import KeptReplies
from broker.sessions.replies import GatedReply, ModelCall
from broker.tasks.channel import CALL_GRACE_S, AgentChannel, TaskTokens
from broker.util.jsontext import dumps, encode, parse_object
from broker.util.money import to_usd
from broker.util.redaction import redact_object

LISTS: dict[str, Api] = {
    "/llm/v1/models": "openai-chat",
    "/llm/v1/models/{model:path}": "openai-chat",
    "/llm/v1beta/models": "gemini",
    "/llm/v1beta/models/{model:path}": "gemini",
}
SDK_HEADERS: dict[str, Api] = {"x-goog-api-key": "gemini", "anthropic-version": "anthropic"}
JSON = "application/json"
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
KEEP_ALIVE_S = 5


def routes(meter: Meter, tokens: TaskTokens, authority: Authority | None) -> list[Route]:
    """Without an authority, only task tokens are taken."""
    posts = [
        Route("/llm" + path, kind(format, meter, tokens, authority), methods=["POST"])
        for format in (*FORMATS.values(), EMBEDDINGS)
        for kind, paths in ((CallRoute, format.call_paths), (CountRoute, format.count_paths))
        for path in paths
    ]
    lists = [
        Route(path, ListRoute(FORMATS[api], meter, tokens, authority), methods=["GET"]) for path, api in LISTS.items()
    ]
    served = ", ".join(f"POST {route.path}" for route in posts if "{" not in route.path)

    async def not_served(request: Request) -> Response:
        detail = (
            f"The broker does not serve {request.method} {request.url.path[:200]}. It serves {served}, "
            "Gemini's generateContent, streamGenerateContent and countTokens, and GET /llm/v1/models."
        )
        error = BrokerError(404, "no_such_route", detail)
        return error_response(error, dumps(FORMATS[_sdk_format(request, "openai-chat")].error(error)))

    return [*posts, *lists, Route("/llm/{path:path}", not_served, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])]


def _sdk_format(request: Request, default: Api) -> Api:
    """Where vendors share a path, only the headers tell their SDKs apart."""
    return next((api for header, api in SDK_HEADERS.items() if header in request.headers), default)


class MeterRoute:
    """What the routes of all formats share: who is calling, and errors in the format's own shape."""

    def __init__(self, format: Format, meter: Meter, tokens: TaskTokens, authority: Authority | None) -> None:
        self._format, self._meter, self._tokens, self._authority = format, meter, tokens, authority

    async def __call__(self, asgi: AsgiScope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(CallRequest(asgi, receive, send), send)
            if response is None:
                return
        except ProviderRefusal as refusal:
            # A proxy in front of the provider answers with a page, or with nothing.
            is_json = refusal.body.lstrip().startswith(("{", "["))
            response = error_response(refusal, refusal.body if is_json else dumps(self._format.error(refusal)))
        except BrokerError as error:
            # Claude Code takes a 403 for a bad token, and tries new ones for minutes without showing the reason.
            if error.status == 403 and self._authority and is_claude_code(asgi["headers"]):
                error.status = 402
            response = error_response(error, dumps(self._format.error(error)))
        await response(asgi, receive, send)

    async def _answer(self, request: Request, send: Send) -> Response | None:
        """Returns None if it has streamed the answer itself."""
        raise NotImplementedError

    async def _open(self, request: Request) -> tuple[CallScope, AgentChannel | None, ModelRequest]:
        """Who is calling, and with what. No body is read for a stranger."""
        token = token_of(request.headers)
        if self._tokens.channel_for(token):
            body = await self._body(request)
            # An agent puts the results of its own tools straight into its next request.
            body.outline = redact_object(body.body)
            # The task may have stopped while the body was on its way.
            if channel := self._tokens.channel_for(token):
                return channel.scope, channel, body
        if self._authority is None:
            raise BrokerError(401, "unauthenticated", NO_CREDENTIAL)
        return await caller_scope(self._authority, request), None, await self._body(request)

    async def _body(self, request: Request) -> ModelRequest:
        text = await read_body(request) if request.method == "POST" else b"{}"
        skim = partial(ModelRequest.skimmed, self._format, text, request.headers)
        if not (asked := await at_its_pace(len(text), skim)):
            body = await at_its_pace(len(text), partial(parse_object, text, from_agent=True))
            purpose = "embeddings" if self._format is EMBEDDINGS else "main"
            asked = ModelRequest(self._format, body, request.headers, purpose)
        if self._format.api == "gemini":
            streamed = request.scope["path"].endswith(":streamGenerateContent")
            if streamed and request.query_params.get("alt") != "sse":
                raise BrokerError(400, "invalid_request", "Streams are served as events. Add `?alt=sse`.")
            asked.outline.update(model=request.path_params.get("model"), stream=streamed)
        return asked


class CountRoute(MeterRoute):
    """Counts a request's tokens."""

    async def _answer(self, request: Request, send: Send) -> Response:
        scope, _, asked = await self._open(request)
        return Response(await self._meter.count_tokens(scope, asked), media_type=JSON)


class ListRoute(MeterRoute):
    """Lists the models that the caller may call."""

    async def _answer(self, request: Request, send: Send) -> Response:
        scope, _, _ = await self._open(request)
        api = _sdk_format(request, self._format.api)
        return Response(
            encode(listing(await self._meter.offered(scope), api, request.path_params.get("model"))), media_type=JSON
        )


class CallRoute(MeterRoute):
    """Makes a model call, plain or streamed."""

    @cached_property
    def _kept(self) -> KeptReplies:
        return KeptReplies(self._meter.store)

    async def _answer(self, request: Request, send: Send) -> Response | None:
        scope, channel, asked = await self._open(request)

        call: ModelCall = partial(channel.serve_model, asked) if channel else partial(self._meter.call, scope, asked)
        gated = None
        # A task's tools meet the gate by another way.
        if channel is None and self._format is not EMBEDDINGS:
            if self._format.api == "openai-responses":
                answer_withheld_calls(asked)
            gated = GatedReply.if_needed(self._kept, scope, asked)
        if gated:
            stated_s, usual_s = stated_wait_s(request.headers), scope.runtime.config.session_wait_s
            wait_s = partial(patience_s, stated_s, usual_s, {} if asked.is_streamed else request.headers)
            call = partial(gated.answer, call, wait_s, partial(hang_up, request.receive))
        if not asked.is_streamed:
            answer = await call(None)
            return Response(answer.unsent, headers=_headers(asked, gated), media_type=JSON)
        await self._stream(asked, call, gated, request.receive, send)
        return None

    async def _stream(
        self, asked: ModelRequest, call: ModelCall, gated: GatedReply | None, receive: Receive, send: Send
    ) -> None:
        started = False

        async def sink(chunk: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                headers = STREAM_HEADERS + [(k.encode(), v.encode()) for k, v in _headers(asked, gated).items()]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": chunk, "more_body": more})

        calling = asyncio.ensure_future(call(sink))
        watcher = asyncio.create_task(_cancel_on_hang_up(receive, calling))
        try:
            while (await asyncio.wait([calling], timeout=KEEP_ALIVE_S if gated else None))[1]:
                if gated and gated.keep_alive:
                    await sink(gated.keep_alive)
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
        elif isinstance(error, ProviderRefusal) and error.events and (started or error.code == "context_overflow"):
            # Agents such as Codex know an overflow only by the provider's event, and SDKs raise only on ours.
            events = gated.passing(error.events) if gated else error.events
            await sink(events + self._format.error_event(error).encode(), more=False)
        elif started and isinstance(error, BrokerError):
            await sink(self._format.error_event(error).encode(), more=False)
        else:
            raise error


def _headers(asked: ModelRequest, gated: GatedReply | None) -> dict[str, str]:
    """A stream's headers go before its cost is known."""
    headers = {} if asked.lowered_cap is None else {"broker-output-cap": str(asked.lowered_cap)}
    if budgets := [(room.unspent, room.account.budget) for room in asked.rooms if room.account.budget]:
        unspent, headers["broker-budget"] = min(budgets)
        headers["broker-budget-remaining-usd"] = to_usd(max(unspent - asked.cost, 0))
    if gated and gated.withheld:
        headers["broker-withheld"] = gated.withheld
    return headers


async def _cancel_on_hang_up(receive: Receive, calling: asyncio.Future[Answer]) -> None:
    await hang_up(receive)
    await asyncio.sleep(CALL_GRACE_S)
    calling.cancel()
