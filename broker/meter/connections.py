"""HTTP to providers: aiohttp makes and keeps the connections, and httptools reads the replies.

aiohttp's own sessions would take a fifth of a plain call's CPU, and nearly half of a stream's.
"""

import asyncio
import re
from functools import lru_cache
from typing import cast

import aiohttp
import httptools
from aiohttp.connector import Connection
from yarl import URL

from broker.config.proxies import proxy_for
from broker.providers.endpoints import HttpRequest

CONNECT_TIMEOUT = aiohttp.ClientTimeout(connect=30, sock_connect=10)
MAX_REPLY_BYTES = 64 * 2**20
# Reading stops here until the caller has caught up.
MAX_UNREAD_BYTES = 2**18
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class NotSent(Exception):
    """No byte of the request has left."""


class Reply(asyncio.Protocol):
    """The reply to one request, as it arrives. Reading it raises `OSError`, `TimeoutError` among them, or `ValueError`.

    It stands in for aiohttp's own protocol until `close` gives the connection back.
    """

    def __init__(self, connection: Connection, transport: asyncio.Transport, timeout_s: float) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        """Under names in lower case."""
        self._connection, self._transport = connection, transport
        self._loop, self._pools_protocol = asyncio.get_running_loop(), cast(asyncio.Protocol, connection.protocol)
        self._chunks: list[bytes] = []
        # The parser calls this for each event of a stream, so it must not be Python code.
        self.on_body = self._chunks.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._received = self._read_to = 0
        self._is_whole = self._is_reusable = self._is_paused = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._gathering: asyncio.TimerHandle | None = None
        self._timeout = self._loop.call_later(timeout_s, self._fail, TimeoutError())
        self._transport.set_protocol(self)

    async def begun(self) -> None:
        """Waits for the status and the headers."""
        while not self.status:
            await self._more()

    async def read(self) -> bytes:
        """All of the body that has come since the last call. It is empty only at the end."""
        while not (self._chunks or self._is_whole):
            await self._more()
        data, self._read_to = b"".join(self._chunks), self._received
        self._chunks.clear()
        return data

    async def read_all(self) -> bytes:
        chunks = []
        while self._chunks or not self._is_whole:
            chunks.append(await self.read())
        return b"".join(chunks)

    def let_gather(self, seconds: float) -> None:
        """Leaves what comes in this time in the kernel, where it wakes nobody."""
        if not (self._is_whole or self._error or self._gathering):
            self._pause(True)
            self._gathering = self._loop.call_later(seconds, self._end_gathering)

    def close(self) -> None:
        self._timeout.cancel()
        if self._gathering:
            self._gathering.cancel()
        self._parser = None
        transport = self._transport
        # A server may answer before it has read the whole request.
        if self._is_reusable and not (self._error or transport.is_closing() or transport.get_write_buffer_size()):
            self._pause(False)
            transport.set_protocol(self._pools_protocol)
            self._connection.release()
        else:
            transport.abort()
            self._connection.close()

    def _more(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        if self._is_paused and not self._gathering:
            self._pause(False)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _end_gathering(self) -> None:
        self._gathering = None
        self._pause(False)

    def _pause(self, is_paused: bool) -> None:
        if is_paused != self._is_paused and not self._transport.is_closing():
            self._is_paused = is_paused
            # Paused TLS would still read its socket, and uvloop drops what it has read if the server then hangs up.
            if is_paused and (limit_tls_buffer := getattr(self._transport, "set_read_buffer_limits", None)):
                limit_tls_buffer(high=1, low=0)
            (self._transport.pause_reading if is_paused else self._transport.resume_reading)()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, error: Exception) -> None:
        self._error, self._parser = self._error or error, None
        self._pause(True)
        self._wake()

    # What the transport and the parser call.

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > MAX_REPLY_BYTES:
            self._fail(ValueError(f"it is over {MAX_REPLY_BYTES // 2**20} MB"))
        elif self._parser:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._fail(ValueError(f"it is not valid HTTP: {error}"))
        if self._received - self._read_to > MAX_UNREAD_BYTES:
            self._pause(True)
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        # A body with no stated length ends with its connection.
        if self.status and not (error or self._error or self.headers.keys() & {"content-length", "transfer-encoding"}):
            self._is_whole = True
        self._fail(error or ConnectionError("the connection closed early"))
        # A pool that is closing waits to hear of this.
        self._pools_protocol.connection_lost(None)

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise ValueError("a second reply")
        self.headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        # A status under 200 only announces the reply.
        if self._parser and (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        if self._parser and self.status:
            self._is_whole, self._is_reusable = True, self._parser.should_keep_alive()


class Connections:
    """The pool of connections to all providers."""

    def __init__(self) -> None:
        self._connector = aiohttp.TCPConnector(limit=0)
        self._route, self._head = lru_cache(256)(_route), lru_cache(256)(_head)

    async def close(self) -> None:
        await self._connector.close()

    async def post(self, request: HttpRequest, timeout_s: float) -> Reply:
        """Raises `NotSent`. The timeout runs from the first byte sent to the last one read. Close the reply."""
        connection = None
        try:
            route = self._route(request.url)
            connection = await self._connector.connect(route, [], CONNECT_TIMEOUT)
            head = self._head(route, *request.headers.items()) + b"%d\r\n\r\n" % sum(map(len, request.pieces))
            if not (transport := connection.transport) or transport.is_closing():
                raise ConnectionError("it closed the connection at once")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if connection:
                connection.close()
            raise NotSent(str(error) or "the connection timed out") from error
        # The reply takes over first, or aiohttp's protocol would be told to pause writing and never to resume.
        reply = Reply(connection, transport, timeout_s)
        transport.writelines([head, *request.pieces])
        return reply


def _route(url: str) -> aiohttp.ClientRequest:
    """It is never sent. It says where to connect, and gains the host's header and any credentials in the addresses."""
    proxy, loop = proxy_for(url), asyncio.get_running_loop()
    usual = {"Accept-Encoding": "identity"}
    return aiohttp.ClientRequest(
        "GET", URL(url, encoded=True), headers=usual, proxy=URL(proxy) if proxy else None, loop=loop
    )


def _head(route: aiohttp.ClientRequest, *given: tuple[str, str]) -> bytes:
    """All of a request's head but the value of its last header, the length."""
    target = route.url if route.proxy and not route.is_ssl() else route.url.raw_path_qs
    headers = {name.lower(): value for name, value in (*route.headers.items(), *given)}
    headers.pop("content-length", None)
    lines = [f"POST {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "content-length: "]
    if _CONTROL.search("".join(lines)):
        raise ValueError("its address or a header has a control character, such as a line break after a key")
    return "\r\n".join(lines).encode()
