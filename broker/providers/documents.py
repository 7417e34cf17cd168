"""How many tokens a PDF can come to, where its provider has no call that counts them."""

import base64
import re
import zlib
from collections.abc import Iterator

# Providers send each page as a picture and as text.
TOKENS_PER_PAGE = 8000
# A page's drawing commands are several times as long as the text that they draw.
COMMAND_BYTES_PER_TOKEN = 3
MAX_INFLATED_BYTES = 64 * 2**20
MAX_STREAMS = 20_000

_STREAM = re.compile(rb"(?<!end)stream\r?\n")
_PAGE = re.compile(rb"/Type\s{0,20}/Page\b")
_PAGE_COUNT = re.compile(rb"/Count\s{1,20}(\d{1,9})")
_SHOWS_TEXT = re.compile(rb"[)>\]]\s?T[jJ]\s")


def max_pdf_tokens(data: str) -> int | None:
    """Takes base64 or a data URL. None for anything but a PDF whose pages can be counted."""
    pages = claimed = command_bytes = 0
    try:
        pdf = base64.urlsafe_b64decode(data.rpartition(",")[2] + "==")
        if b"%PDF-" not in pdf[:1024] or b"/Encrypt" in pdf:
            return None
        for part in _parts(pdf):
            pages += len(_PAGE.findall(part))
            claimed = max([claimed, *map(int, _PAGE_COUNT.findall(part))])
            command_bytes += len(part) if part is not pdf and _SHOWS_TEXT.search(part) else 0
    except ValueError:
        return None
    pages = max(pages, claimed)
    return max(pages * TOKENS_PER_PAGE, command_bytes // COMMAND_BYTES_PER_TOKEN) if pages else None


def _parts(pdf: bytes) -> Iterator[bytes]:
    """The file, and each of its compressed streams, since pages may be listed in those."""
    yield pdf
    starts, left = [found.end() for found in _STREAM.finditer(pdf)], MAX_INFLATED_BYTES
    if len(starts) > MAX_STREAMS:
        raise ValueError("too many streams")
    for start, end in zip(starts, [*starts[1:], len(pdf)], strict=False):
        try:
            part = zlib.decompressobj().decompress(pdf[start:end], left)
        except zlib.error:
            continue
        if (left := left - len(part)) <= 0:
            raise ValueError("too large")
        yield part
