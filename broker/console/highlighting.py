"""Code in colour, as far as a page has time for it. What cannot be coloured is shown plain."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

from markupsafe import Markup, escape

MAX_CHARS = 50_000
PAGE_S = 0.5
"""After this long, a page starts on no more code. What it has coloured is remembered, so a reload gets further."""

Coloured = list[list[str] | None]


class _OutOfTime(Exception):
    """Unlike a result, it is not remembered."""


class _Lexing:
    """One page's process, which starts when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._left_s = PAGE_S

    def ask(self, name: str, texts: Sequence[str]) -> Coloured:
        if self._left_s <= 0:
            raise _OutOfTime
        self._process = process = self._process or _started()
        started = time.monotonic()
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps([name, texts]).encode() + b"\n")
        process.stdin.flush()
        answer = process.stdout.readline()
        self._left_s -= time.monotonic() - started
        if not answer.endswith(b"\n"):  # The lexer has failed, or has used up its time.
            self.close()
            return [None] * len(texts)
        return list(json.loads(answer))

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _started() -> subprocess.Popen[bytes]:
    command, pipe = [sys.executable, "-I", str(Path(__file__).with_name("lexing.py"))], subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env={})
    assert process.stdout
    process.stdout.readline()
    return process


_lexing = ContextVar[_Lexing]("lexing")


@contextmanager
def one_page() -> Iterator[None]:
    """`lines` works inside it. Both block."""
    token = _lexing.set(lexing := _Lexing())
    try:
        yield
    finally:
        _lexing.reset(token)
        lexing.close()


def lines(name: str, *texts: str) -> list[list[Markup]]:
    """For each text, its lines. `name` is a language's or a file's."""
    found: Coloured = [None] * len(texts)
    if name and 0 < sum(map(len, texts)) <= MAX_CHARS:
        with suppress(_OutOfTime, OSError):
            found = _remembered(name[-100:], texts)
    return [
        list(map(Markup, coloured) if coloured else map(escape, text.split("\n")))
        for text, coloured in zip(texts, found, strict=True)
    ]


def highlighted(text: str, name: str) -> Markup:
    return Markup("\n").join(lines(name, text)[0])


@lru_cache(256)
def _remembered(name: str, texts: tuple[str, ...]) -> Coloured:
    return _lexing.get().ask(name, texts)
