"""Sends a call to its provider, again after failures that are not billed, and notes how far it got."""

import asyncio
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime

import aiohttp
import orjson

from broker.config.proxies import proxy_for
from broker.errors import BrokerError
from broker.executor import Json
from broker.providers.deployments import Deployment
from broker.providers.endpoints import Framing, HttpRequest
from broker.providers.formats.base import Assembler
from broker.providers.request import ModelRequest, Outgoing
from broker.util import clock
from broker.util.redaction import redact

Sink = Callable[[bytes], Awaitable[None]]

CONNECT_TIMEOUT_S = 10
FIRST_RETRY_S = 0.5
MAX_REPLY_BYTES = 64 * 2**20
NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.InvalidURL,
)
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What reading a reply of the wrong shape raises."""
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([\d.]+)s"')


class ProviderError(BrokerError):
    """A call that the broker let through, and that then failed."""


class ProviderRefusal(ProviderError):
    """The provider answered with an error. Its own body goes on to the caller."""

    def __init__(self, provider: str, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        self.body = redact(body.decode(errors="replace"))
        self.wait_s = _asked_wait_s(headers, self.body)
        self.is_final = headers.get("x-should-retry") == "false" or '"insufficient_quota"' in self.body
        detail = f"Provider {provider!r} answered {status}: {self.body[:2000]}"
        delay_s = None if self.wait_s is None else math.ceil(self.wait_s)
        super().__init__(status if status >= 400 else 502, "provider_error", detail, retry_after_s=delay_s)


def is_transient(error: BrokerError) -> bool:
    """Whether the provider is busy or down, as against the request being wrong."""
    if isinstance(error, ProviderRefusal):
        return error.status in (408, 409, 429) or error.status >= 500
    return error.code == "provider_unreachable"


def _asked_wait_s(headers: Mapping[str, str], body: str) -> float | None:
    after, in_body = headers.get("retry-after", ""), _RETRY_DELAY.search(body)
    readings: list[Callable[[], float]] = [
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(after),
        lambda: parsedate_to_datetime(after).timestamp() - clock.now_ms() / 1000,
        lambda: float(in_body[1] if in_body else ""),
    ]
    for read in readings:
        with suppress(ValueError):
            if math.isfinite(seconds := read()):
                return max(seconds, 0)
    return None


@dataclass(slots=True)
class Exchange:
    """How far a call has got. It is filled in as the call goes, so that it can be settled however it ends."""

    assembler: Assembler | None
    sink: Sink | None = None
    may_be_billed: bool = False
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
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), read_bufsize=2**18
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(self, model: Deployment, request: ModelRequest, outgoing: Outgoing, exchange: Exchange) -> None:
        """All tries share the provider's timeout, so that they end before their hold expires."""
        provider, timeout_s = model.provider, model.provider.timeout_s
        deadline = time.monotonic() + timeout_s
        for tries in range(provider.retries + 1):
            try:
                await self._try(model, await model.endpoint.prepare(request, outgoing), timeout_s, exchange)
                return
            except ProviderError as error:
                wait_s = min(FIRST_RETRY_S * 2**tries, provider.max_retry_wait_s) * random.uniform(0.5, 1)
                if isinstance(error, ProviderRefusal):
                    if error.is_final:
                        raise
                    wait_s = wait_s if error.wait_s is None else error.wait_s
                timeout_s = deadline - time.monotonic() - wait_s
                has_time = wait_s <= provider.max_retry_wait_s and timeout_s >= 1
                if tries == provider.retries or not (is_transient(error) and has_time):
                    raise
            await asyncio.sleep(wait_s)

    async def _try(self, model: Deployment, call: HttpRequest, timeout_s: float, exchange: Exchange) -> None:
        provider = model.provider_name
        exchange.may_be_billed, exchange.sent_at = True, time.monotonic()
        try:
            async with self._session.post(
                call.url,
                data=call.body,
                headers=call.headers,
                proxy=proxy_for(call.url),
                timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=CONNECT_TIMEOUT_S),
                allow_redirects=False,
            ) as response:
                exchange.request_id = response.headers.get("x-request-id") or response.headers.get("request-id", "")
                if response.status >= 300:
                    exchange.may_be_billed = False
                    if response.status == 401:
                        # Passed on, it would tell the caller that its own key is wrong, and show a part of this one.
                        detail = f"Provider {provider!r} refused the broker's key. Check providers.{provider}.api_key."
                        raise ProviderError(424, "provider_key_refused", detail)
                    raise ProviderRefusal(provider, response.status, await _whole(response), response.headers)
                if exchange.assembler:
                    await _relay(response, model.endpoint.framing(), exchange, exchange.assembler)
                else:
                    exchange.unsent = await _whole(response)
                    exchange.body = dict(orjson.loads(exchange.unsent))
                exchange.complete = True
        except NEVER_SENT as error:
            exchange.may_be_billed = False
            detail = f"Provider {provider!r} cannot be reached ({error}). Check that it is up, and its base_url."
            raise ProviderError(502, "provider_unreachable", redact(detail)) from error
        except (aiohttp.ClientError, TimeoutError, *MALFORMED) as error:
            cause = f"no answer in {timeout_s:g} s" if isinstance(error, TimeoutError) else str(error)
            detail = f"The reply of provider {provider!r} was lost or unreadable ({cause})."
            raise ProviderError(502, "reply_lost", redact(detail)) from error


async def _whole(response: aiohttp.ClientResponse) -> bytes:
    chunks = []
    while chunk := await _next_chunk(response):
        chunks.append(chunk)
    return b"".join(chunks)


async def _next_chunk(response: aiohttp.ClientResponse) -> bytes:
    chunk = await response.content.readany()
    if response.content.total_bytes > MAX_REPLY_BYTES:
        raise ValueError(f"it is over {MAX_REPLY_BYTES // 2**20} MB")
    return chunk


async def _relay(response: aiohttp.ClientResponse, framing: Framing, exchange: Exchange, assembler: Assembler) -> None:
    """Passes on whole events as they arrive."""
    while chunk := await _next_chunk(response):
        wanted = b"".join(event for event, data in framing.events(chunk) if not data or assembler.feed(data))
        if assembler.finished:
            exchange.unsent += wanted
        elif exchange.sink and wanted:
            await exchange.sink(wanted)
    if not assembler.finished:
        raise ValueError("the stream ended early")
