"""Carries many byte streams over one pair of pipes. The broker and a container's supervisor each run one end.

Each stream has a window of its own, so one that nobody reads stalls no other and takes no more memory.
A container imports this on whatever Python its image has, so it needs no more than Python 3.8, and few modules.
"""

from __future__ import annotations

import _socket
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Protocol

    class Loop(Protocol):
        """The part of asyncio's that a relay uses."""

        def add_reader(self, fd: int, callback: Callable[[], object], /) -> object: ...
        def add_writer(self, fd: int, callback: Callable[[], object], /) -> object: ...
        def remove_reader(self, fd: int, /) -> object: ...
        def remove_writer(self, fd: int, /) -> object: ...


# A frame is its kind, a number and the length of its payload. For the relay's own kinds, the number is a stream's.
HEADER = struct.Struct("!BII")
DATA, END, WRITTEN, UNWANTED = range(4)
# From the broker: run a command, kill it, and clear up after it.
START, KILL, CLEAR = range(4, 7)
# From the supervisor. EXITED has the exit code, and CONNECTED a new stream's number and its port.
CONNECTED, USAGE, EXITED, IDLE = range(7, 11)
STDIN, STDOUT, STDERR = range(3)

CHUNK_BYTES = 2**16
WINDOW_BYTES = 2**18
MAX_PAYLOAD_BYTES = 2**23
MAX_UNSENT_BYTES = 2**28


class Relay:
    """One end. It owns every descriptor that it is given. The other end may be hostile: a wrong frame closes it."""

    def __init__(
        self,
        loop: Loop,
        incoming: int,
        outgoing: int,
        on_frame: Callable[[int, int, bytes], None],
        on_close: Callable[[], None],
    ) -> None:
        self.is_closed = False
        self.sources: dict[int, _Source] = {}
        self.sinks: dict[int, _Sink] = {}
        self._loop, self._incoming, self._on_frame, self._on_close = loop, incoming, on_frame, on_close
        self._received = bytearray()
        self._out = _Sink(loop, outgoing, lambda count: None, self.close)
        os.set_blocking(incoming, False)
        loop.add_reader(incoming, self._receive)

    def send(self, kind: int, number: int = 0, payload: bytes = b"") -> None:
        if not self.is_closed:
            self._out.write(HEADER.pack(kind, number, len(payload)) + payload)

    def add_source(self, stream: int, fd: int) -> None:
        """What can be read from `fd` goes to the other end's sink of this number."""

        def on_read(data: bytes) -> None:
            if not data:
                self.sources.pop(stream).close()
            self.send(DATA if data else END, stream, data)

        self.sources[stream] = _Source(self._loop, fd, on_read)

    def add_sink(self, stream: int, fd: int) -> None:
        def on_done() -> None:
            self.sinks.pop(stream).close()
            self.send(UNWANTED, stream)

        self.sinks[stream] = _Sink(self._loop, fd, lambda count: self.send(WRITTEN, stream, b"%d" % count), on_done)

    def add_socket(self, stream: int, fd: int) -> None:
        self.add_source(stream, os.dup(fd))
        self.add_sink(stream, fd)

    def drop_streams(self) -> None:
        while self.sources:
            self.sources.popitem()[1].close()
        while self.sinks:
            self.sinks.popitem()[1].close()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.drop_streams()
            self._loop.remove_reader(self._incoming)
            os.close(self._incoming)
            self._out.close()
            self._on_close()

    def _receive(self) -> None:
        data = _read(self._incoming, WINDOW_BYTES)
        self._received += data or b""
        try:
            while len(self._received) >= HEADER.size and not self.is_closed:
                kind, number, length = HEADER.unpack_from(self._received)
                if length > MAX_PAYLOAD_BYTES or len(self._out.unwritten) > MAX_UNSENT_BYTES:
                    raise ValueError("over a limit")
                if len(self._received) < HEADER.size + length:
                    break
                payload = bytes(self._received[HEADER.size : HEADER.size + length])
                del self._received[: HEADER.size + length]
                self._take(kind, number, payload)
        except (ValueError, LookupError):
            self.close()
        if data == b"":
            self.close()

    def _take(self, kind: int, number: int, payload: bytes) -> None:
        """A frame for a stream that has been closed was on its way by then, and is dropped."""
        source, sink = self.sources.get(number), self.sinks.get(number)
        if kind == DATA and sink:
            if len(sink.unwritten) > WINDOW_BYTES:
                raise ValueError("over the window")
            sink.write(payload)
        elif kind == END and sink:
            sink.end()
        elif kind == WRITTEN and source:
            source.widen(int(payload))
        elif kind == UNWANTED and source:
            self.sources.pop(number).close()
        elif kind > UNWANTED:
            self._on_frame(kind, number, payload)


class _Source:
    """Reads a descriptor while the other end has room."""

    def __init__(self, loop: Loop, fd: int, on_read: Callable[[bytes], None]) -> None:
        self._loop, self._fd, self._on_read, self._room = loop, fd, on_read, 0
        os.set_blocking(fd, False)
        self.widen(WINDOW_BYTES)

    def widen(self, count: int) -> None:
        if self._room <= 0 < self._room + count:
            self._loop.add_reader(self._fd, self._read)
        self._room += count

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        os.close(self._fd)

    def _read(self) -> None:
        data = _read(self._fd, CHUNK_BYTES)
        if data is not None:
            self._room -= len(data)
            if self._room <= 0:
                self._loop.remove_reader(self._fd)
            self._on_read(data)


class _Sink:
    """Writes to a descriptor as fast as that takes it. It is done once all is written, or nobody reads any more."""

    def __init__(self, loop: Loop, fd: int, on_written: Callable[[int], None], on_done: Callable[[], None]) -> None:
        self.unwritten = bytearray()
        self._loop, self._fd, self._on_written, self._on_done = loop, fd, on_written, on_done
        self._has_ended = False
        os.set_blocking(fd, False)

    def write(self, data: bytes) -> None:
        self.unwritten += data
        self._loop.add_writer(self._fd, self._flush)

    def end(self) -> None:
        self._has_ended = True
        self.write(b"")

    def close(self) -> None:
        self._loop.remove_writer(self._fd)
        try:
            # A socket's source keeps it open, so its peer has to be told.
            connection = _socket.socket(fileno=self._fd)
        except OSError:
            os.close(self._fd)
            return
        try:  # noqa: SIM105
            connection.shutdown(_socket.SHUT_WR)
        except OSError:
            pass
        connection.close()

    def _flush(self) -> None:
        try:
            count = os.write(self._fd, self.unwritten)
        except BlockingIOError:
            return
        except OSError:
            self._on_done()
            return
        del self.unwritten[:count]
        self._on_written(count)
        if not self.unwritten:
            self._loop.remove_writer(self._fd)
            if self._has_ended:
                self._on_done()


def _read(fd: int, most: int) -> bytes | None:
    """None if there is nothing yet."""
    try:
        return os.read(fd, most)
    except BlockingIOError:
        return None
    except OSError:
        return b""
