"""Splits a streamed reply into events."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from broker.util.jsontext import encode, loads

_EVENT_END = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)
_ERROR = re.compile(rb"^error: ?([^\r\n]*)", re.MULTILINE)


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
        return [
            (event + b"\n\n", data) if (data := b"\n".join(_DATA.findall(event))) else _without_data(event)
            for event in events
        ]


def _without_data(event: bytes) -> tuple[bytes, bytes]:
    """llama.cpp sends an error in a field of its own, which SDKs pass over. It becomes an ordinary error event."""
    said = b"\n".join(_ERROR.findall(event))
    if not said:
        return event + b"\n\n", b""
    error = {"message": said.decode(errors="replace")}
    with suppress(ValueError):
        if isinstance(parsed := loads(said), dict) and parsed:
            error = parsed.get("error") or parsed
    data = encode({"type": "error", "error": error})
    return b"event: error\ndata: " + data + b"\n\n", data
