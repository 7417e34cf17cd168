"""A stand-in for a provider's tokenizer, and its prompt cache."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from broker.executor import Json
from broker.util.jsontext import encode

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1500
TOKENS_PER_PDF_PAGE = 2000
LEAST_CACHED_TOKENS = 1024
AUTOMATIC_CACHE_STEP = 128
# How many blocks before a cache marker are searched for an earlier entry.
LOOKBACK_BLOCKS = 20

_MEDIA = re.compile(rb'(?:(?<=;base64,)|(?<="data":"))(?:JVBER|iVBOR|/9j/|R0lG|UklG)[\w+/=-]+')
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")


class InputTokens(NamedTuple):
    """A request's input, by how it is billed."""

    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


def count_tokens(blocks: Sequence[Json]) -> int:
    return sum(map(_tokens, blocks))


def prefix_digests(blocks: Sequence[Json]) -> Iterator[str]:
    """One for each block, which covers it and all before it."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(_encoded(block))
        yield digest.hexdigest()[:32]


class PromptCache:
    """Remembers the prefixes that it has seen, for each model. Nothing expires until `clear`."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()

    def clear(self) -> None:
        self._known.clear()

    def use(self, model: str, blocks: Sequence[Json], markers: Sequence[int] | None) -> InputTokens:
        """`markers` are the blocks at which the caller pays to write. With None, every prefix is kept for free."""
        keys = [(model, digest) for digest in prefix_digests(blocks)]
        sizes = list(accumulate(map(_tokens, blocks)))
        total = sizes[-1] if sizes else 0
        ends = [n for n in (range(len(keys)) if markers is None else markers) if sizes[n] >= LEAST_CACHED_TOKENS]
        searched = {n for end in ends for n in range(max(end - LOOKBACK_BLOCKS, 0), end + 1)}
        read = max((sizes[n] for n in searched if keys[n] in self._known), default=0)
        self._known.update(keys[n] for n in ends)
        if markers is None:
            read -= read % AUTOMATIC_CACHE_STEP
            return InputTokens(total - read, read, 0)
        written = max((sizes[n] for n in ends), default=0) - read
        return InputTokens(total - read - written, read, written)


def _encoded(block: Json) -> bytes:
    """A cache marker is no part of the prompt."""
    content: Any = {name: value for name, value in block.items() if name != "cache_control"}
    return encode(content, sort_keys=True)


def _tokens(block: Json) -> int:
    encoded = _encoded(block)
    return len(_MEDIA.sub(b"", encoded)) // BYTES_PER_TOKEN + sum(map(_media_tokens, _MEDIA.findall(encoded)))


def _media_tokens(data: bytes) -> int:
    if not data.startswith(b"JVBER"):
        return TOKENS_PER_IMAGE
    return TOKENS_PER_PDF_PAGE * max(len(_PDF_PAGE.findall(base64.urlsafe_b64decode(data + b"=="))), 1)
