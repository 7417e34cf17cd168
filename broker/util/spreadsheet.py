"""Tables as files that a spreadsheet opens.

As a program, it reads pickled pages of rows, the first with only the headings, and writes an XLSX file.
"""

import csv
import io
import os
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import IO, Literal

Format = Literal["csv", "xlsx"]
Cell = str | int | Decimal | datetime | None
Rows = Iterable[Sequence[Cell]]

FORMULA_STARTS = frozenset("=+-@\t\r\n")
XLSX_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
COLUMN_WIDTH = 20
NICENESS = 10


def as_text(value: str) -> str:
    """A spreadsheet would run a cell of a CSV file that starts like a formula."""
    return "'" + value if value[:1] in FORMULA_STARTS else value


def table_file(format: Format, columns: Sequence[str], rows: Rows) -> bytes:
    if format == "xlsx":
        _write_workbook(file := io.BytesIO(), columns, rows)
        return file.getvalue()
    # Without the mark, Excel reads the file in the system's code page.
    return "\ufeff".encode() + csv_lines([columns, *rows])


def csv_lines(rows: Rows) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue().encode()


def _write_workbook(file: IO[bytes], columns: Sequence[Cell], rows: Rows) -> None:
    """Each cell has a type, so it reads the same in every locale."""
    import xlsxwriter  # Slow to import.

    with tempfile.TemporaryDirectory() as folder:
        book = xlsxwriter.Workbook(file, {"constant_memory": True, "remove_timezone": True, "tmpdir": folder})
        sheet, heading = book.add_worksheet(), book.add_format({"bold": True})
        money, time = (book.add_format({"num_format": form}) for form in ("0.00#######", "yyyy-mm-dd hh:mm:ss"))
        sheet.set_column(0, len(columns) - 1, COLUMN_WIDTH)
        sheet.freeze_panes(1, 0)
        for column, name in enumerate(columns):
            sheet.write_string(0, column, name, heading)
        for line, row in enumerate(rows, 1):
            for column, cell in enumerate(row):
                if isinstance(cell, datetime):
                    sheet.write_datetime(line, column, cell, time)
                elif isinstance(cell, int | Decimal):
                    sheet.write_number(line, column, cell, None if isinstance(cell, int) else money)
                elif cell:
                    sheet.write_string(line, column, cell)
        book.close()


def _csv_cell(cell: Cell) -> object:
    if isinstance(cell, datetime):
        return f"{cell:%Y-%m-%d %H:%M:%S}"
    return as_text(cell) if isinstance(cell, str) else f"{cell:f}" if isinstance(cell, Decimal) else cell


def _unpickled(pages: io.BufferedReader) -> Iterator[Sequence[Cell]]:
    while pages.peek(1):
        yield from pickle.load(pages)


if __name__ == "__main__":
    os.nice(NICENESS)
    with open(sys.stdin.fileno(), "rb") as given:
        lines = _unpickled(given)
        _write_workbook(sys.stdout.buffer, next(lines), lines)
