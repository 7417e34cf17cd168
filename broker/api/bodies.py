"""Large bodies, in and out, in a bounded amount of memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from tempfile import TemporaryFile
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from broker.api import uploads
from broker.api.http import LARGE_BYTES, body_chunks, chunks_of
from broker.errors import BrokerError
from broker.executor import Json
from broker.journal.archives import Upload
from broker.util.lanes import Pace, Turns

# A sender that has vanished would keep its turn for good.
SILENCE_TIMEOUT_S = 60

# Several may arrive at once, onto disk, so that a slow sender does not hold up its team.
_arriving, _handled = Turns(8), Pace()


class LargeBody:
    """One that has begun to arrive. A lane has one in memory at a time, so close it once its content is let go."""

    def __init__(self, start: bytes, rest: AsyncIterator[bytes]) -> None:
        self.upload: Upload | None = None
        self._start, self._rest, self._held = start, rest, AsyncExitStack()

    async def parse(self, archive_at: uploads.Place | None) -> Json:
        async with _arriving.of_lane():
            file = self._held.enter_context(TemporaryFile())  # noqa: SIM115
            file.write(self._start)
            self._start = b""
            while chunk := await _next_chunk(self._rest):
                file.write(chunk)
            await self._held.enter_async_context(_handled.turn())
            body, self.upload = await asyncio.to_thread(uploads.parse, file, archive_at)
            # Freeing a large file takes a while.
            self._held.push_async_callback(asyncio.to_thread, file.close)
            return body

    async def close(self) -> None:
        await self._held.aclose()


async def receive(request: Request) -> bytes | LargeBody:
    chunks, size, rest = [], 0, body_chunks(request)
    async for chunk in rest:
        chunks.append(chunk)
        if (size := size + len(chunk)) > LARGE_BYTES:
            return LargeBody(b"".join(chunks), rest)
    return b"".join(chunks)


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
