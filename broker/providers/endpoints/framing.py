"""Splits a streamed reply into events."""

import re
from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter
from typing import Protocol

from broker.util.jsontext import encode, loads

_USUAL_EVENT = re.compile(rb"^((?:event: .*+\n)?data: (.++)\n\n)", re.MULTILINE)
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
        if searched and not _EVENT_END.search(self._partial, searched):
            return []
        text = bytes(self._partial).replace(b"\r\n", b"\n")
        whole, end, rest = text.rpartition(b"\n\n")
        self._partial, whole = bytearray(rest), whole + end
        # Nearly every event is one line of data, after its name or nothing. One search then splits them all.
        usual: list[tuple[bytes, bytes]] = _USUAL_EVENT.findall(whole)
        if sum(map(len, map(itemgetter(0), usual))) == len(whole):
            return usual
        return [_with_data(event) for event in whole.split(b"\n\n") if event.strip()]


def _with_data(event: bytes) -> tuple[bytes, bytes]:
    if data := b"\n".join(_DATA.findall(event)):
        return event + b"\n\n", data
    return _without_data(event)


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
