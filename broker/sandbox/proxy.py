"""A sandbox's way to other hosts: an HTTP proxy that connects only where it is permitted to."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self
from urllib.parse import urlsplit

from broker.errors import BrokerError
from broker.executor import ProcessError
from broker.store import StoreUnavailable

Permit = Callable[[str, int], Awaitable[Sequence[str]]]
"""The addresses at which a host and port may be reached. Raises `BrokerError`."""
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

PORT = 3128
ENVIRONMENT = {
    spelling: value
    for name, value in (
        ("http_proxy", f"http://127.0.0.1:{PORT}"),
        ("https_proxy", f"http://127.0.0.1:{PORT}"),
        ("no_proxy", "127.0.0.1,localhost"),
    )
    for spelling in (name, name.upper())
}
MAX_CONNECTIONS = 256
MAX_REFUSALS_KEPT = 5
CONNECT_TIMEOUT_S = 30
MAX_PHRASE_CHARS = 500
CHUNK_BYTES = 2**16
_REPLACED_HEADERS = (b"host:", b"connection:", b"proxy-")


class Proxy:
    """Serves one sandbox's connections to other hosts."""

    def __init__(self, permit: Permit) -> None:
        self.refusals: list[str] = []
        """Why the first few hosts were refused."""
        self._permit = permit
        self._connections: set[asyncio.Task[None]] = set()
        self._outage: StoreUnavailable | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """A process that failed because a connection could not be recorded is not at fault, so its task resumes."""
        self.close()
        if self._outage and isinstance(error, ProcessError):
            raise self._outage

    def protocol(self, to: tuple[str, int] | None = None) -> asyncio.Protocol:
        """With a host and port, a connection leads straight there, for a program that will not use a proxy."""
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), partial(self._accept, to))

    def close(self) -> None:
        for connection in self._connections:
            connection.cancel()

    async def connect(self, host: str, port: int) -> Streams:
        """Raises `BrokerError` and `OSError`."""
        *others, last = await self._permit(host, port)
        for address in others:
            with suppress(OSError):
                return await asyncio.open_connection(address, port)
        return await asyncio.open_connection(last, port)

    def _accept(self, to: tuple[str, int] | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.close()
            return
        connection = asyncio.create_task(self._serve(to, reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _serve(
        self, to: tuple[str, int] | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                host, port, head = (*to, b"") if to else _read_request(await reader.readuntil(b"\r\n\r\n"))
                their_reader, their_writer = await self.connect(host, port)
        except BrokerError as error:
            if isinstance(error, StoreUnavailable):
                self._outage = error
            if error.detail not in self.refusals and len(self.refusals) < MAX_REFUSALS_KEPT:
                self.refusals.append(error.detail)
            writer.write(_refusal(error.status, error.detail))
        except (ValueError, EOFError, asyncio.LimitOverrunError):
            writer.write(_refusal(400, "This is an HTTP proxy."))
        except OSError:
            writer.write(_refusal(502, "The host cannot be reached."))
        else:
            if head:
                their_writer.write(head)
            elif not to:
                writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            await exchange((reader, writer), (their_reader, their_writer))


def _read_request(head: bytes) -> tuple[str, int, bytes]:
    """The host, the port, and what to send there first: nothing for a tunnel."""
    line, *headers = head.rstrip().split(b"\r\n")
    method, target, version = line.decode("ascii").split()
    url = urlsplit(f"//{target}" if method == "CONNECT" else target)
    if not url.hostname or url.scheme not in ("", "http"):
        raise ValueError(target)
    if method == "CONNECT":
        return url.hostname, url.port or 443, b""
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    start = f"{method} {path} {version}\r\nHost: {url.netloc.rpartition('@')[2]}\r\nConnection: close".encode()
    kept = [header for header in headers if not header.lower().startswith(_REPLACED_HEADERS)]
    return url.hostname, url.port or 80, b"\r\n".join([start, *kept, b"", b""])


async def exchange(client: Streams, host: Streams) -> None:
    """Carries bytes both ways until the host has no more."""
    sending = asyncio.create_task(_pump(client[0], host[1]))
    try:
        await _pump(host[0], client[1])
    finally:
        sending.cancel()
        host[1].close()


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, RuntimeError):
        while chunk := await reader.read(CHUNK_BYTES):
            writer.write(chunk)
            await writer.drain()
        writer.write_eof()


def _refusal(status: int, text: str) -> bytes:
    # Of a refused tunnel, most clients show only the status line.
    body, phrase = f"{text}\n".encode(), re.sub(r"[^ -~]", "?", text)[:MAX_PHRASE_CHARS]
    return f"HTTP/1.1 {status} {phrase}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
