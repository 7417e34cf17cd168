"""Writes a large table for a download, and leaves the server's interpreter to other work."""

import asyncio
import os
import pickle
import sys
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import ExitStack
from typing import BinaryIO

from broker.util import lanes, spreadsheet
from broker.util.spreadsheet import Cell, Format

Page = Sequence[Sequence[Cell]]

PAGE_ROWS = 250
"""Few enough that making a page holds up other requests for only a few milliseconds."""

_turns = lanes.Turns(1)


async def write(format: Format, columns: Sequence[str], pages: AsyncIterable[Page]) -> BinaryIO:
    """A lane writes one at a time. The caller closes the file."""
    async with _turns.of_lane():
        with ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            await (_write_xlsx if format == "xlsx" else _write_csv)(file, columns, pages)
            on_failure.pop_all()
    file.seek(0)
    return file


async def in_pages(rows: Page) -> AsyncIterator[Page]:
    for start in range(0, len(rows), PAGE_ROWS):
        yield rows[start : start + PAGE_ROWS]


async def _write_csv(file: BinaryIO, columns: Sequence[str], pages: AsyncIterable[Page]) -> None:
    file.write(spreadsheet.table_file("csv", columns, ()))
    async for page in pages:
        file.write(await lanes.run_long(spreadsheet.csv_lines, page))


async def _write_xlsx(file: BinaryIO, columns: Sequence[str], pages: AsyncIterable[Page]) -> None:
    """In a process of its own, since it takes seconds of Python. Pages are read only as fast as it takes them."""
    # With the folder, a writer that is killed leaves none of its rows on the disk.
    with tempfile.TemporaryDirectory() as folder:
        writer = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", spreadsheet.__file__),
            stdin=asyncio.subprocess.PIPE,
            stdout=file,
            env={"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": folder},
        )
        assert writer.stdin
        try:
            writer.stdin.write(pickle.dumps([columns]))
            async for page in pages:
                writer.stdin.write(pickle.dumps(page))
                await writer.stdin.drain()
            writer.stdin.close()
            if status := await writer.wait():
                raise OSError(f"The writer of an XLSX file ended with status {status}.")
        finally:
            if writer.returncode is None:
                writer.kill()
                await writer.wait()
