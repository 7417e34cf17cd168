"""Large bodies, in and out, in a bounded amount of memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from tempfile import TemporaryFile
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from broker.api.http import CHUNK_BYTES, LARGE_BYTES, body_chunks
from broker.errors import BrokerError
from broker.executor import Json
from broker.util.jsontext import parse_object
from broker.util.lanes import Pace, Turns

# A sender that has vanished would keep its turn for good.
SILENCE_TIMEOUT_S = 60

# Several may arrive at once, onto disk, so that a slow sender does not hold up its team.
_arriving, _handled = Turns(8), Pace()


async def read_in_turn(request: Request, turns: AsyncExitStack) -> Json:
    """A lane has one large body in memory at a time. Close `turns` when its content is no longer held."""
    start, rest = bytearray(), body_chunks(request)
    async for chunk in rest:
        start += chunk
        if len(start) > LARGE_BYTES:
            break
    else:
        return parse_object(bytes(start))
    async with _arriving.of_lane():
        with TemporaryFile() as file:
            file.write(start)
            while chunk := await _next_chunk(rest):
                file.write(chunk)
            await turns.enter_async_context(_handled.turn())
            file.seek(0)
            return await asyncio.to_thread(lambda: parse_object(file.read()))


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    """Empty at the end."""
    try:
        async with asyncio.timeout(SILENCE_TIMEOUT_S):
            return await anext(chunks, b"")
    except TimeoutError:
        detail = f"Nothing more of the body came for {SILENCE_TIMEOUT_S} s. Send it again."
        raise BrokerError(408, "body_stalled", detail) from None


async def json_response(body: bytes, status: int) -> Response:
    """A large body waits on disk, since its reader may be slow or may never read it."""
    if len(body) <= LARGE_BYTES:
        return Response(body, status, media_type="application/json")
    chunks = chunks_of(await asyncio.to_thread(spool, body))
    return StreamingResponse(chunks, status, {"Content-Length": str(len(body))}, "application/json")


def spool(*parts: bytes) -> BinaryIO:
    """Blocks."""
    file = TemporaryFile()  # noqa: SIM115
    file.writelines(parts)
    file.seek(0)
    return file


async def chunks_of(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield chunk
