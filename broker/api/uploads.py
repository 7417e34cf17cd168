"""Leaves the archive of a large body on disk. As one string, it would stop the event loop each time it was copied."""

import re
import secrets
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, BinaryIO

from broker.executor import Json
from broker.journal.archives import PART_CHARS, Upload
from broker.util.jsontext import loads, parse_object

Place = Callable[[Json], object]
"""Gives what a body has where an API takes `workspace.archive`."""

_OPENING = re.compile(rb'"archive"\s{0,16}:\s{0,16}"')
OPENING_BYTES = 64
ESCAPE_BYTES = len(r"\u002B")


def at(value: Any, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def parse(file: BinaryIO, place: Place | None) -> tuple[Json, Upload | None]:
    """Blocks. If there is an upload, the body has its `marker` for an archive, and the file must stay open."""
    if place and (found := _find_archive(file)):
        (cuts, chars), marker = found, secrets.token_hex(16)
        # Only the parser can tell that the text which looked like the archive is in the archive's place.
        body = parse_object(_read(file, 0, cuts[0]) + marker.encode() + _read(file, cuts[-1]))
        if place(body) == marker:
            return body, Upload(marker, chars, lambda: (_text(_read(file, *span)) for span in pairwise(cuts)))
    return parse_object(_read(file, 0)), None


def _find_archive(file: BinaryIO) -> tuple[list[int], int] | None:
    """The first long string under that name: the offsets that cut it into parts, and its length."""
    for start in _openings(file):
        if (found := _cut_up(file, start)) and found[1] > PART_CHARS:
            return found
    return None


def _openings(file: BinaryIO) -> Iterator[int]:
    """The last one in each part, since a long string cannot have another behind it there."""
    start = 0
    while part := _read(file, start, start + PART_CHARS + OPENING_BYTES):
        if (name := part.rfind(b'"archive"', 0, PART_CHARS + len(b'"archive"') - 1)) >= 0 and (
            opening := _OPENING.match(part, name)
        ):
            yield start + opening.end()
        start += PART_CHARS


def _cut_up(file: BinaryIO, start: int) -> tuple[list[int], int] | None:
    """None for a string that is not like base64. Encoders escape its line breaks, and some its `/` and `+`."""
    cuts, chars = [start], 0
    while part := _read(file, cuts[-1], cuts[-1] + PART_CHARS):
        part, quote, _ = part.partition(b'"')
        if not quote and (escape := part.rfind(b"\\", -ESCAPE_BYTES)) > 0:
            part = part[:escape]
        try:
            chars += len(_text(part))
        except ValueError:
            return None
        cuts.append(cuts[-1] + len(part))
        if quote:
            return cuts, chars
    return None


def _text(part: bytes) -> str:
    return str(loads(b'"%b"' % part))


def _read(file: BinaryIO, start: int, end: int | None = None) -> bytes:
    file.seek(start)
    return file.read(-1 if end is None else end - start)
