"""Any route, as JSON or bytes, with errors and retries."""

import asyncio
import json
import os
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Self

import httpx2

from broker.errors import BrokerError, SetupError, Unreachable
from broker.laptop.credentials import DEFAULT_URL, Credentials

# A report over the whole ledger can take minutes.
TIMEOUT = httpx2.Timeout(600, connect=10)
# The broker pings a quiet stream, so one that is silent for this long is dead.
STREAM_SILENCE_S = 60
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 2.0
GATEWAY_ERRORS = (502, 503, 504)


class Connection:
    """`url` and `key` default to `BROKER_URL` and `BROKER_KEY`, and then to what `broker login` has saved.

    A lost broker is waited for during `patience_s`.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        patience_s: float = 60,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        url = url or os.getenv("BROKER_URL")
        if url and not _is_address(url):
            raise SetupError(f"{url!r} is not a broker's address. Set BROKER_URL to one such as {DEFAULT_URL}.")
        self._credentials = Credentials(url, key)
        self.url = self._credentials.transport.url
        self._http = httpx2.AsyncClient(base_url=self.url, timeout=TIMEOUT, transport=transport)
        self._patience_s, self._has_connected = patience_s, False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None, /, **query: Any
    ) -> Any:
        """Raises `BrokerError` for a refusal. Only what is safe to repeat is sent again."""
        may_repeat, outage = method == "GET" or "Idempotency-Key" in (headers or {}), Outage(self)
        while True:
            try:
                async with aclosing(await self._open(method, path, query, json=body, headers=headers)) as reply:
                    return json.loads(await reply.aread())
            except httpx2.TransportError as error:
                await outage.bear(error, may_repeat)
            except BrokerError as refusal:
                await outage.sit_out(refusal, method == "GET")
            except UnicodeEncodeError as error:
                raise SetupError(f"Some of the text is not valid Unicode ({error}). Send it as UTF-8.") from None
            except ValueError:
                raise SetupError(f"{self.url} did not answer {path} with JSON. Is it a broker?") from None

    async def get(self, path: str, /, **query: Any) -> Any:
        return await self.request("GET", path, **query)

    async def post(self, path: str, body: Any = None) -> Any:
        return await self.request("POST", path, body)

    async def items(self, path: str, /, **query: Any) -> AsyncGenerator[Any]:
        """From every page."""
        while True:
            page = await self.get(path, **query)
            for item in page["items"]:
                yield item
            if not page["next"]:
                return
            query["cursor"] = page["next"]

    async def chunks(self, path: str, /, **query: Any) -> AsyncGenerator[bytes]:
        """A download. One that breaks off raises `Unreachable`."""
        outage = Outage(self)
        while True:
            try:
                async with aclosing(await self._open("GET", path, query)) as reply:
                    async for chunk in reply.aiter_bytes():
                        yield chunk
                return
            except httpx2.TransportError as error:
                await outage.bear(error, may_repeat=False)
            except BrokerError as refusal:
                await outage.sit_out(refusal)

    async def _events(self, path: str, after: int) -> AsyncGenerator[str]:
        headers = {"Accept": "text/event-stream", "Last-Event-ID": str(after)}
        async with aclosing(await self._open("GET", path, {}, headers=headers, timeout=STREAM_SILENCE_S)) as reply:
            async for event in httpx2.EventSource(reply, max_event_size=None):
                if event.data:
                    yield event.data

    async def _open(self, method: str, path: str, query: Mapping[str, Any], **options: Any) -> httpx2.Response:
        given = {name: value for name, value in query.items() if value is not None}
        request = self._http.build_request(method, path, params=given or None, **options)
        if "Authorization" not in request.headers:
            request.headers.update(self._credentials.header())
        reply = await self._http.send(request, stream=True)
        self._has_connected = True
        if reply.is_success:
            return reply
        body = await reply.aread()
        if reply.headers.get("content-type") == "application/problem+json":
            problem, after = json.loads(body), reply.headers.get("retry-after", "")
            if problem["code"] == "draining":
                raise httpx2.ProxyError(problem["detail"])
            extra = {name: value for name, value in problem.items() if name not in ("title", "status")}
            raise BrokerError(reply.status_code, retry_after_s=int(after) if after.isdecimal() else None, **extra)
        if reply.status_code in GATEWAY_ERRORS:
            raise httpx2.ProxyError(reply.reason_phrase)
        raise BrokerError(reply.status_code, "", f"{self.url} answered {reply.status_code} {reply.reason_phrase}.")

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def _is_address(text: str) -> bool:
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        return False
    return url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 2**16


class Outage:
    """Paces the tries of one request."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._pause_s = connection, FIRST_PAUSE_S
        self._since: float | None = None

    async def sit_out(self, refusal: BrokerError, is_read: bool = True) -> None:
        """A read that is told to come back later does so, since the work that it asks about is already paid for."""
        self._since = self._since or time.monotonic()
        patience_s = self._connection._patience_s - (time.monotonic() - self._since)
        if not is_read or refusal.retry_after_s is None or refusal.retry_after_s > patience_s:
            raise refusal
        await self._connection._pause(max(refusal.retry_after_s, FIRST_PAUSE_S))

    async def bear(self, error: httpx2.TransportError, may_repeat: bool = True) -> None:
        connection, self._since = self._connection, self._since or time.monotonic()
        # An address that has never taken a connection is more likely wrong than down.
        never_there = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) and not connection._has_connected
        if not may_repeat or never_there or time.monotonic() - self._since >= connection._patience_s:
            cause = str(error) or type(error).__name__
            raise Unreachable(f"No answer from {connection.url} ({cause}). Start `broker serve`, or set BROKER_URL.")
        connection._has_connected = True
        await connection._pause(self._pause_s)
        self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)
