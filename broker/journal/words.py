"""Splits text into the words that are indexed and searched for, the same way for both databases."""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache

EDGE_CHARS = 10_000
"""Of a long text, this much is indexed at each end. It keeps a task's words under PostgreSQL's limit of 1 MB."""
MAX_WORD_CHARS = 64
SHORTEST_PREFIX = 3
UNFINISHED = "§unfinished"
"""Marks a task whose executor, status and outcome may have changed since it was indexed."""

# Thai, Lao, Japanese and Chinese have no spaces between words, so every run of three characters is indexed.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# Accents and vowel signs, which `\w` leaves out.
_MARKS = "".join(sign for sign in map(chr, range(0x300, 0xE00)) if unicodedata.category(sign).startswith("M"))
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]+|[{_MARKS}])+)")


def of_texts(texts: Iterable[str]) -> set[str]:
    edges = (text if len(text) <= 2 * EDGE_CHARS else f"{text[:EDGE_CHARS]} {text[-EDGE_CHARS:]}" for text in texts)
    found = _split(" ".join({part for text in edges for part in text.split()}))
    triples = {run[at : at + 3] for run, _ in found for at in range(len(run))}
    return triples | {word[:MAX_WORD_CHARS] for _, word in found if word}


def of_query(query: str) -> Iterator[tuple[str, bool]]:
    """The words that a task must have, each with whether a longer word that it begins will do."""
    for found in map(_split, query.split()):
        for place, (run, word) in enumerate(found, 1):
            if word:
                yield word[:MAX_WORD_CHARS], place == len(found) and len(word) >= SHORTEST_PREFIX
            else:
                yield from ((run[at : at + 3], len(run) < 3) for at in range(max(len(run) - 2, 1)))


@lru_cache(4096)
def fact(column: str, value: str) -> str:
    """A word that no text has, so that the index serves filters too. Two values may share one."""
    return f"§{zlib.crc32(f'{column}={value}'.encode()):08x}"


def _split(text: str) -> list[tuple[str, str]]:
    """Each pair holds either a run of an unspaced script or a word."""
    return _WORD.findall(unicodedata.normalize("NFC", text.casefold()))
