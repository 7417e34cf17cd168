"""Large bodies, in and out, in a bounded amount of memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from tempfile import TemporaryFile
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from broker.api.http import CHUNK_BYTES, LARGE_BYTES, read_body
from broker.errors import BrokerError
from broker.executor import Json
from broker.util.jsontext import parse_object
from broker.util.lanes import Pace, Turns

# A sender that has vanished would keep its turn for good.
SILENCE_TIMEOUT_S = 60

# Several may arrive at once, so that a slow sender does not hold up its team.
_arriving, _handled = Turns(3), Pace()


async def read_in_turn(request: Request, turns: AsyncExitStack) -> Json:
    """A large body waits, unread, for its lane's turn. Close `turns` when its content is no longer held."""
    has_turn = False

    async def on_progress(size: int) -> None:
        nonlocal has_turn
        if size > LARGE_BYTES:
            if not has_turn:
                await turns.enter_async_context(_arriving.of_lane())
                has_turn = True
            silence.reschedule(asyncio.get_running_loop().time() + SILENCE_TIMEOUT_S)

    try:
        async with asyncio.timeout(None) as silence:
            body = await read_body(request, on_progress=on_progress)
    except TimeoutError:
        detail = f"Nothing more of the body came for {SILENCE_TIMEOUT_S} s. Send it again."
        raise BrokerError(408, "body_stalled", detail) from None
    if len(body) > LARGE_BYTES:
        await turns.enter_async_context(_handled.turn())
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
