"""The proxy for a browser. A SOCKS connection leads to one host, so no request can go to the host of an earlier one."""

import asyncio

from broker.errors import BrokerError
from broker.sandbox.proxy import CONNECT_TIMEOUT_S, Proxy, exchange

PORT = 1080
VERSION, NO_AUTHENTICATION, CONNECT, BY_NAME = 5, 0, 1, 3
SUCCEEDED, UNREACHABLE = 0, 4


class SocksProxy(Proxy):
    """SOCKS 5 (RFC 1928), for a client that leaves look-ups to the proxy and so sends every host as a name."""

    async def _serve(
        self, to: tuple[str, int] | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                theirs = await self.connect(*await _read_request(reader, writer))
        except (BrokerError, ValueError, EOFError, OSError):
            writer.write(_reply(UNREACHABLE))
        else:
            writer.write(_reply(SUCCEEDED))
            await exchange((reader, writer), theirs)


async def _read_request(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> tuple[str, int]:
    _, method_count = await reader.readexactly(2)
    await reader.readexactly(method_count)
    writer.write(bytes([VERSION, NO_AUTHENTICATION]))
    version, command, _, kind, length = await reader.readexactly(5)
    if (version, command, kind) != (VERSION, CONNECT, BY_NAME):
        raise ValueError("not a request for a host by its name")
    return (await reader.readexactly(length)).decode("ascii"), int.from_bytes(await reader.readexactly(2))


def _reply(status: int) -> bytes:
    """It ends with the proxy's own address and port, which no client needs: 0.0.0.0 and 0."""
    return bytes([VERSION, status, 0, 1]) + bytes(6)
