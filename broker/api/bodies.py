"""Large bodies, in and out, in a bounded amount of memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from tempfile import TemporaryFile
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from broker.api.http import CHUNK_BYTES, MAX_BODY_BYTES, read_body
from broker.executor import Json
from broker.util.jsontext import parse_object
from broker.util.lanes import Turns

LARGE_BYTES = 2**20

# Several may arrive at once, so that a slow sender does not hold up its team.
_arriving, _handled = Turns(3), Turns(1)


async def read_in_turn(request: Request, turns: AsyncExitStack) -> Json:
    """A large body waits, unread, for its lane's turn. Close `turns` when its content is no longer held."""

    async def take_turn() -> None:
        await turns.enter_async_context(_arriving.of_lane())

    body = await read_body(request, MAX_BODY_BYTES, on_passing=(LARGE_BYTES, take_turn))
    if len(body) > LARGE_BYTES:
        await turns.enter_async_context(_handled.of_lane())
        return await asyncio.to_thread(parse_object, body)
    return parse_object(body)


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
