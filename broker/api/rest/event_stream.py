"""A task's events as server-sent events. A reader that stalls holds a chunk of memory, however large they are."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import BinaryIO

from sse_starlette import EventSourceResponse

from broker.api.bodies import spool
from broker.api.http import CHUNK_BYTES, chunks_of
from broker.schemas.tasks import EventView

Frame = bytes | BinaryIO


def frame(event: EventView) -> Frame:
    """A large one is on disk."""
    parts = f"id: {event.seq}\nevent: {event.type}\ndata: ".encode(), event.__pydantic_serializer__.to_json(event)
    return spool(*parts, b"\n\n") if len(parts[1]) > CHUNK_BYTES else b"".join((*parts, b"\n\n"))


def response(frames: AsyncGenerator[Frame, None]) -> EventSourceResponse:
    is_inside_frame = False

    async def chunks() -> AsyncIterator[bytes]:
        nonlocal is_inside_frame
        async with aclosing(frames):
            async for each in frames:
                if isinstance(each, bytes):
                    yield each
                    continue
                is_inside_frame = True
                async for chunk in chunks_of(each):
                    yield chunk
                is_inside_frame = False

    def ping() -> bytes:
        return b"" if is_inside_frame else b": ping\n\n"

    return EventSourceResponse(chunks(), sep="\n", ping_message_factory=ping)  # type: ignore[arg-type]
