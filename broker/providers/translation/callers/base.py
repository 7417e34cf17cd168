"""What the callers' sides share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from broker.errors import BrokerError
from broker.executor import Json
from broker.providers.translation.neutral import Call, Piece, Prompt, Reply, Tool
from broker.util.jsontext import encode

KEEP_ALIVE_S = 5


class Caller(ABC):
    """Reads one format's requests. An instance writes one reply.

    A stream has text and thinking as they come. Tool calls come at its end, once they are known to be whole.
    """

    OVERFLOW: ClassVar[str]
    """How its vendor says that the input is too long."""

    def __init__(self, request: Json, tools: dict[str, Tool], id: str, model: str) -> None:
        self._request, self._tools, self._id, self._model = request, tools, id, model
        self._created = int(time.time())
        self._events: list[bytes] = []
        self._sent_at: float | None = None
        self._open: str | None = None
        self._has_text = False

    @staticmethod
    @abstractmethod
    def read(request: Json) -> Prompt:
        """Raises `Untranslatable`."""

    @staticmethod
    @abstractmethod
    def without_our_reasoning(turns: list[Json]) -> list[Json]: ...

    @abstractmethod
    def reply(self, reply: Reply) -> Json: ...

    def count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    def stream(self, pieces: Iterable[Piece]) -> bytes:
        self._write(pieces)
        if not self._events and time.monotonic() - (self._sent_at or 0) > KEEP_ALIVE_S:
            # Agents give up on a quiet stream, and a tool call can take minutes to write.
            self._keep_alive()
        return self._flush()

    def end(self, pieces: Iterable[Piece], reply: Reply) -> bytes:
        self._write(pieces)
        if reply.text and not self._has_text:
            self._write([("text", reply.text)])
        self._close_block()
        self._end(reply)
        return self._flush()

    def failure(self, error: BrokerError) -> bytes:
        """What goes before the format's own error event."""
        return b""

    def _write(self, pieces: Iterable[Piece]) -> None:
        if self._sent_at is None:
            self._sent_at = time.monotonic()
            self._begin()
        for kind, text in pieces:
            if kind != self._open:
                self._close_block()
                self._open = kind
                self._open_block()
            self._has_text = self._has_text or kind == "text"
            self._piece(text)

    def _flush(self) -> bytes:
        events, self._events = b"".join(self._events), []
        if events:
            self._sent_at = time.monotonic()
        return events

    def _send(self, data: Json) -> None:
        self._events.append(b"data: %b\n\n" % encode(data))

    def _send_named(self, type: str, /, **data: Any) -> None:
        self._events.append(b"event: %b\ndata: %b\n\n" % (type.encode(), encode({"type": type, **data})))

    def _tool(self, call: Call) -> Tool:
        """A tool that the model made up is the caller's to refuse."""
        return self._tools.get(call.name) or Tool(call.name, "", {})

    def _begin(self) -> None:
        return

    def _open_block(self) -> None:
        return

    def _close_block(self) -> None:
        return

    @abstractmethod
    def _piece(self, text: str) -> None: ...

    @abstractmethod
    def _keep_alive(self) -> None: ...

    @abstractmethod
    def _end(self, reply: Reply) -> None: ...
