"""Bedrock's binary stream. It is read here, and not by botocore, so that an API key needs no extra."""

import struct
from base64 import b64decode
from collections.abc import Iterator
from zlib import crc32

from broker.util.jsontext import encode, loads

CONTENT_TYPE = "application/vnd.amazon.eventstream"
# The frame's length, its headers' length, and a checksum of those two.
_PRELUDE = struct.Struct(">III")
CHECKSUM_BYTES = 4
# By a header's type. The other two types, bytes and text, give their own length.
FIXED_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
ERROR_TYPES = {
    "throttlingException": "rate_limit_error",
    "validationException": "invalid_request_error",
    "serviceUnavailableException": "overloaded_error",
}


class EventStream:
    """Turns each frame into the event that Anthropic's own API would have sent."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def events(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        self._partial += chunk
        while len(self._partial) >= _PRELUDE.size:
            size, headers_size, checksum = _PRELUDE.unpack_from(self._partial)
            if crc32(self._partial[:8]) != checksum or size < _PRELUDE.size + headers_size + CHECKSUM_BYTES:
                raise ValueError("a frame of the stream is damaged")
            if len(self._partial) < size:
                return
            frame, end = bytes(self._partial[:size]), _PRELUDE.size + headers_size
            del self._partial[:size]
            if crc32(frame[:-CHECKSUM_BYTES]) != int.from_bytes(frame[-CHECKSUM_BYTES:]):
                raise ValueError("a frame of the stream is damaged")
            if data := _data(_headers(frame[_PRELUDE.size : end]), frame[end:-CHECKSUM_BYTES]):
                name = loads(data)["type"].encode()
                yield b"event: %s\ndata: %s\n\n" % (name, data.replace(b"\n", b"\ndata: ")), data


def _data(headers: dict[bytes, bytes], payload: bytes) -> bytes:
    if headers[b":message-type"] == b"event":
        return b64decode(loads(payload)["bytes"]) if headers[b":event-type"] == b"chunk" else b""
    kind = (headers.get(b":exception-type") or headers[b":error-code"]).decode()
    message = loads(payload).get("message", "") if payload else headers.get(b":error-message", b"").decode()
    error = {"type": ERROR_TYPES.get(kind, "api_error"), "message": f"{kind}: {message}"}
    return encode({"type": "error", "error": error})


def _headers(data: bytes) -> dict[bytes, bytes]:
    headers, at = {}, 0
    while at < len(data):
        name_end = at + 1 + data[at]
        start, size = name_end + 1, FIXED_VALUE_BYTES.get(data[name_end])
        if size is None:
            start, size = start + 2, int.from_bytes(data[start : start + 2])
        headers[data[at + 1 : name_end]] = data[start : start + size]
        at = start + size
    return headers
