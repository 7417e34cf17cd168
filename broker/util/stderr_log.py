"""Keeps what a child process writes to its stderr from going into the JSON log as it is."""

import asyncio
import logging
import os
from contextlib import suppress
from typing import Self

log = logging.getLogger(__name__)

PIPE_BYTES = 2**16
LAST_WORDS = 2000


class StderrLog:
    """Give `file` to the process, and set `has_started` before it gets any work.

    Its words may quote a prompt, so they are logged only at `debug`, or if it ends before it has started.
    """

    def __init__(self, program: str) -> None:
        self.has_started = False
        self._program, self._last_words = program, ""

    def __enter__(self) -> Self:
        self._reading, writing = os.pipe()
        self.file = os.fdopen(writing, "w")
        os.set_blocking(self._reading, False)
        asyncio.get_running_loop().add_reader(self._reading, self._read)
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.get_running_loop().remove_reader(self._reading)
        self._read()
        self.file.close()
        os.close(self._reading)
        if self._last_words and not self.has_started:
            log.warning("%s did not start, and wrote: %s", self._program, self._last_words.strip())

    def _read(self) -> None:
        with suppress(BlockingIOError):
            text = os.read(self._reading, PIPE_BYTES).decode(errors="replace")
            self._last_words = (self._last_words + text)[-LAST_WORDS:]
            log.debug("a program wrote to its stderr", extra={"program": self._program, "text": text})
