"""Sends a call to its provider, again after failures that are not billed, and notes how far it got."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec import Struct, field

from broker.config.models import ProviderConfig
from broker.executor import Json
from broker.meter.connections import Connections, NotSent, Reply
from broker.meter.errors import NoCredentials, ProviderError, ProviderUnreachable, refusal
from broker.providers import failures
from broker.providers.deployments import Deployment
from broker.providers.endpoints import CredentialsError, HttpRequest
from broker.providers.formats.base import Assembler, Format, OnText
from broker.providers.request import ModelRequest, Outgoing
from broker.util.jsontext import dumps, encode, loads

Sink = Callable[[bytes], Awaitable[None]]

FIRST_RETRY_S = 0.5
# The events before a stream's first output are kept back for this long, so that the call can still be tried again.
OPENING_S = 10
# After its first words, a fast stream is read only this often, since a reading costs far more than an event.
READ_INTERVAL_S = 0.02
PROMPT_READINGS = 3
TRICKLE_BYTES = 2**15
REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")
MALFORMED = (ValueError, RecursionError, LookupError, TypeError, AttributeError)
"""What reading a reply of the wrong shape raises."""


class Retries:
    """What is left of one call's tries at one provider. They share its timeout, so that they end before their hold."""

    def __init__(self, provider: ProviderConfig, timeout_s: float | None = None) -> None:
        """With a timeout of its own, the call has one try."""
        self.timeout_s = timeout_s or provider.timeout_s
        self._deadline = time.monotonic() + self.timeout_s
        self._used, self._allowed = 0, 0 if timeout_s else provider.retries
        self._max_wait_s = provider.max_retry_wait_s

    async def wait_after(self, error: ProviderError) -> bool:
        """Waits until the next try is due, or says that there is none."""
        backoff_s = min(FIRST_RETRY_S * 2**self._used, self._max_wait_s) * random.uniform(0.5, 1)
        wait_s = backoff_s if error.wait_s is None else error.wait_s
        left_s = self._deadline - time.monotonic() - wait_s
        if not error.can_retry or self._used == self._allowed or wait_s > self._max_wait_s or left_s < 1:
            return False
        self._used, self.timeout_s = self._used + 1, left_s
        await asyncio.sleep(wait_s)
        return True


class Exchange(Struct):
    """How far a call has got. It is filled in as the call goes, so that it can be settled however it ends."""

    is_streamed: bool = False
    sink: Sink | None = None
    on_text: OnText | None = None
    assembler: Assembler | None = None
    may_be_billed: bool = False
    has_relayed: bool = False
    """The sink has had a part of the reply, so no other reply can take its place."""
    complete: bool = False
    sent_at: float = 0
    """By the monotonic clock."""
    request_id: str = ""
    body: Json = field(default_factory=dict)
    unsent: bytes = b""
    """What the caller gets once the call is settled: a plain reply, or the end of a stream."""

    def reply(self) -> Json:
        return self.assembler.reply() if self.assembler else self.body


class Upstream:
    """The connections to all providers."""

    def __init__(self) -> None:
        self._connections = Connections()
        self._keep_connections: set[str] = set()
        """The addresses that have answered, and are not llama.cpp."""

    async def close(self) -> None:
        await self._connections.close()

    async def send(
        self, model: Deployment, request: ModelRequest, outgoing: Outgoing, exchange: Exchange, retries: Retries
    ) -> None:
        while True:
            try:
                call = await _prepare(model, request, outgoing)
                return await self._try(model, request, call, retries.timeout_s, exchange)
            except ProviderError as error:
                if exchange.has_relayed:
                    error.can_retry = error.can_fall_back = error.is_rate_limit = error.is_key_refused = False
                if exchange.may_be_billed or not await retries.wait_after(error):
                    raise

    async def _try(
        self, model: Deployment, request: ModelRequest, call: HttpRequest, timeout_s: float, exchange: Exchange
    ) -> None:
        provider = model.provider_name
        exchange.complete, exchange.unsent, exchange.body = False, b"", {}
        if exchange.is_streamed:
            exchange.assembler = request.format.assembler(request.outline, exchange.on_text)
            if call.url.startswith("http:") and model.endpoint.base_url not in self._keep_connections:
                # llama.cpp drops a connection after a stream, and a call lost on it would be charged as an estimate.
                call.headers["Connection"] = "close"
        try:
            reply = await self._connections.post(call, timeout_s)
        except NotSent as error:
            raise ProviderUnreachable(provider, error) from error
        exchange.may_be_billed, exchange.sent_at = True, time.monotonic()
        try:
            await reply.begun()
            exchange.request_id = next(filter(None, map(reply.headers.get, REQUEST_ID_HEADERS)), "")
            if reply.status >= 300:
                exchange.may_be_billed = False
                body = (await reply.read_all()).decode(errors="replace")
                raise refusal(provider, reply.status, call.redact(body), reply.headers)
            if (encoding := reply.headers.get("content-encoding", "identity")) != "identity":
                raise ValueError(f"it is in {encoding[:20]}, though the request said Accept-Encoding: identity")
            if exchange.assembler:
                if reply.headers.get("server") != "llama.cpp":
                    self._keep_connections.add(model.endpoint.base_url)
                failure = await _relay(reply, model, request.format, exchange, exchange.assembler)
            else:
                exchange.unsent = await reply.read_all()
                exchange.body, exchange.complete = _document(exchange.unsent), True
                if call.renamed:
                    exchange.body = {call.renamed.get(name, name): value for name, value in exchange.body.items()}
                    exchange.unsent = encode(exchange.body)
                failure = request.format.failure(exchange.body)
            if failure:
                raise _failed_inside(call, reply, provider, request.format, exchange, failure)
        except (OSError, *MALFORMED) as error:
            cause = f"no answer in {timeout_s:g} s" if isinstance(error, TimeoutError) else str(error)
            detail = f"The reply of provider {provider!r} was lost or unreadable ({cause})."
            raise ProviderError(502, "reply_lost", call.redact(detail)) from error
        finally:
            reply.close()


async def _prepare(model: Deployment, request: ModelRequest, outgoing: Outgoing) -> HttpRequest:
    try:
        return await model.endpoint.prepare(request, outgoing)
    except CredentialsError as error:
        raise NoCredentials(model.provider_name, error) from error


def _failed_inside(
    call: HttpRequest,
    reply: Reply,
    provider: str,
    format: Format,
    exchange: Exchange,
    failure: Json,
) -> ProviderError:
    """The error that this failure inside a 200 would have been, had it come by itself."""
    assembler = exchange.assembler
    exchange.may_be_billed = assembler.has_output if assembler else format.has_output(exchange.body)
    # Reasoning is billed unseen. An early count of output proves nothing: Anthropic's first event has one.
    if usage := format.usage(exchange.reply()):
        exchange.may_be_billed |= bool(usage.cost or usage.reasoning or (exchange.complete and usage.all_output))
    body = dumps(({"type": "error"} if format.api == "anthropic" else {}) | {"error": failure})
    events = call.redact(exchange.unsent.decode(errors="replace")).encode() if assembler else b""
    return refusal(provider, failures.status_of(failure), call.redact(body), reply.headers, events)


def _document(data: bytes) -> Json:
    """Google's OpenAI-compatible API puts an error in a list."""
    match loads(data):
        case dict(document) | [dict(document)]:
            return document
    raise ValueError("it is not a JSON object")


async def _relay(
    reply: Reply, model: Deployment, format: Format, exchange: Exchange, assembler: Assembler
) -> Json | None:
    """Passes on whole events as they arrive. Returns the provider's error, if the stream has one."""
    content_type = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
    framing, first, kept = model.endpoint.framing(content_type), b"", bytearray()
    readings, due_at, feed = 0, 0.0, assembler.feed
    while chunk := await reply.read():
        first, now = first or chunk, time.monotonic()
        for event, data in framing.events(chunk):
            if not data or feed(data):
                kept += event
            if assembler.failure:
                exchange.unsent, exchange.complete = bytes(kept), assembler.finished
                return assembler.failure
        has_begun = assembler.has_output or now - exchange.sent_at > OPENING_S
        readings += has_begun
        is_trickling, due_at = len(chunk) < TRICKLE_BYTES and now < due_at, now + READ_INTERVAL_S
        if is_trickling and readings >= PROMPT_READINGS and not assembler.finished:
            reply.let_gather(READ_INTERVAL_S)
            due_at += READ_INTERVAL_S
        if not exchange.sink:
            kept.clear()
        elif kept and has_begun and not assembler.finished:
            exchange.has_relayed = True
            await exchange.sink(bytes(kept))
            kept.clear()
    if assembler.is_whole():
        exchange.unsent, exchange.complete = bytes(kept), True
        return None
    # Some servers answer a request for a stream with a plain error.
    with suppress(ValueError):
        if failure := format.failure(_document(first)):
            return failure
    raise ValueError("the stream ended early")
