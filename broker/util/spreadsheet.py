"""Tables as files that a spreadsheet opens."""

import csv
import io
import tempfile
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import IO, Literal

Format = Literal["csv", "xlsx"]
Cell = str | int | Decimal | datetime | None

FORMULA_STARTS = frozenset("=+-@\t\r\n")
XLSX_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
COLUMN_WIDTH = 20


def as_text(value: str) -> str:
    """A spreadsheet would run a cell of a CSV file that starts like a formula."""
    return "'" + value if value[:1] in FORMULA_STARTS else value


class Workbook:
    """An XLSX file, written a few rows at a time. Each cell has a type, so it reads the same in every locale."""

    def __init__(self, columns: Sequence[str]) -> None:
        import xlsxwriter  # Slow to import.

        self._folder = tempfile.TemporaryDirectory()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        options = {"constant_memory": True, "remove_timezone": True, "tmpdir": self._folder.name}
        self._book = xlsxwriter.Workbook(self._file, options)
        self._sheet, self._rows = self._book.add_worksheet(), 1
        self._money = self._book.add_format({"num_format": "0.00#######"})
        self._time = self._book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        self._sheet.set_column(0, len(columns) - 1, COLUMN_WIDTH)
        self._sheet.freeze_panes(1, 0)
        heading = self._book.add_format({"bold": True})
        for column, name in enumerate(columns):
            self._sheet.write_string(0, column, name, heading)

    def add(self, rows: Iterable[Sequence[Cell]]) -> None:
        for row in rows:
            for column, cell in enumerate(row):
                if isinstance(cell, datetime):
                    self._sheet.write_datetime(self._rows, column, cell, self._time)
                elif isinstance(cell, int | Decimal):
                    self._sheet.write_number(self._rows, column, cell, None if isinstance(cell, int) else self._money)
                elif cell:
                    self._sheet.write_string(self._rows, column, cell)
            self._rows += 1

    def finish(self) -> IO[bytes]:
        """The caller closes the file."""
        with self._folder:
            self._book.close()
        self._file.seek(0)
        return self._file


def table_file(format: Format, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes:
    if format == "xlsx":
        workbook = Workbook(columns)
        workbook.add(rows)
        with workbook.finish() as file:
            return file.read()
    csv.writer(text := io.StringIO()).writerows(map(_csv_cell, row) for row in (columns, *rows))
    # Without the mark, Excel reads the file in the system's code page.
    return text.getvalue().encode("utf-8-sig")


def _csv_cell(cell: Cell) -> object:
    if isinstance(cell, datetime):
        return f"{cell:%Y-%m-%d %H:%M:%S}"
    return as_text(cell) if isinstance(cell, str) else f"{cell:f}" if isinstance(cell, Decimal) else cell
