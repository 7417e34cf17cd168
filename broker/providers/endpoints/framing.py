"""Splits a streamed reply into events."""

import re
from collections.abc import Iterable
from typing import Protocol

_EVENT_END = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)


class Framing(Protocol):
    """Reads one streamed reply."""

    def events(self, chunk: bytes) -> Iterable[tuple[bytes, bytes]]:
        """Each event that this chunk completes: as a server-sent event for the caller, and its data alone."""


class ServerSentEvents:
    """Splits a `text/event-stream`."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def events(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        searched = max(len(self._partial) - 3, 0)
        self._partial += chunk
        if not _EVENT_END.search(self._partial, searched):
            return []
        *events, rest = _EVENT_END.split(bytes(self._partial))
        self._partial = bytearray(rest)
        return [(event + b"\n\n", b"\n".join(_DATA.findall(event))) for event in events]
