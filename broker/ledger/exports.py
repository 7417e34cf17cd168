"""Ledger rows as files, a page at a time."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import orjson

from broker.errors import BrokerError
from broker.ledger import focus
from broker.ledger.reports import Selection
from broker.schemas.books import ExportFormat, LedgerRowView
from broker.store import Db, Row
from broker.util import clock
from broker.util.money import to_usd
from broker.util.spreadsheet import FORMULA_STARTS, as_text
from broker.util.table_export import PAGE_ROWS, Page

PAGE = 1000
COLUMNS = tuple(LedgerRowView.model_fields)
MAX_WORKBOOK_ROWS = 100_000
_STORED = tuple({"at": "at_ms", "cost_usd": "cost"}.get(name, name) for name in COLUMNS)
_AT, _COST = COLUMNS.index("at"), COLUMNS.index("cost_usd")

Cursor = tuple[int, int]
"""The time and the number of the last row written."""


@dataclass(frozen=True)
class Export:
    """One download of ledger rows, written a page at a time."""

    selection: Selection
    last_seq: int
    """Rows written after the export began are left out, so that it shows one moment."""
    format: ExportFormat
    zone: ZoneInfo
    semicolons: bool
    account: str

    def header(self) -> bytes:
        if self.format == "jsonl":
            return b""
        # Without the mark, Excel reads the file in the system's code page.
        return _csv([focus.COLUMNS], ",") if self.format == "focus" else "\ufeff".encode() + self._table([COLUMNS])

    def page(self, db: Db, cursor: Cursor) -> tuple[bytes, Cursor | None]:
        rows, following = self._read(db, cursor, PAGE)
        return self._render(rows), following

    def typed_page(self, db: Db, cursor: Cursor) -> tuple[Page, Cursor | None]:
        """For `xlsx`, which has no bytes to give until it is whole."""
        rows, following = self._read(db, cursor, PAGE_ROWS)
        return [self._typed_cells(row) for row in rows], following

    def _read(self, db: Db, cursor: Cursor, limit: int) -> tuple[list[Row], Cursor | None]:
        # A second lower bound on the time could be the one that the index is entered by.
        where = replace(self.selection, start_ms=cursor[0]).rows()
        where.add("at_ms + 0 > ? OR seq + 0 > ?", *cursor).add("seq + 0 <= ?", self.last_seq)
        rows = db.all(f"SELECT * FROM ledger WHERE {where} ORDER BY at_ms, seq LIMIT {limit}", *where.params)
        return rows, (rows[-1]["at_ms"], rows[-1]["seq"]) if len(rows) == limit else None

    def _render(self, rows: Sequence[Row]) -> bytes:
        if self.format == "jsonl":
            return b"".join([orjson.dumps(shown(row), option=orjson.OPT_APPEND_NEWLINE) for row in rows])
        if self.format == "focus":
            return _csv((line for row in rows for line in focus.lines(row, self.account, as_text)), ",")
        return self._table(self._cells(rows))

    def _cells(self, rows: Sequence[Row]) -> Iterator[list[Any]]:
        for row in rows:
            values = [row[name] for name in _STORED]
            cells = ["'" + v if type(v) is str and v[:1] in FORMULA_STARTS else v for v in values]
            cells[_AT] = clock.to_datetime(values[_AT]).astimezone(self.zone).isoformat(" ", "seconds")[:19]
            cells[_COST] = to_usd(values[_COST]).replace(".", "," if self.semicolons else ".")
            yield cells

    def _typed_cells(self, row: Row) -> list[Any]:
        cells = [row[name] for name in _STORED]
        cells[_AT], cells[_COST] = clock.to_datetime(cells[_AT]).astimezone(self.zone), Decimal(to_usd(cells[_COST]))
        return cells

    def _table(self, lines: Iterable[Sequence[Any]]) -> bytes:
        return _csv(lines, ";" if self.semicolons else ",")


def check_workbook_size(db: Db, selection: Selection) -> None:
    where = selection.rows()
    if db.one(f"SELECT seq FROM ledger WHERE {where} LIMIT 1 OFFSET {MAX_WORKBOOK_ROWS}", *where.params):
        detail = f"That is over {MAX_WORKBOOK_ROWS:,} rows, too many for XLSX. Choose fewer days, or take CSV."
        raise BrokerError(422, "export_too_large", detail)


def shown(row: Row) -> dict[str, Any]:
    """The fields of a `LedgerRowView`."""
    fields = {
        name: None if (value := row[stored]) == "" else value for name, stored in zip(COLUMNS, _STORED, strict=True)
    }
    fields.update(at=clock.to_iso(row["at_ms"]), cost_usd=to_usd(row["cost"]))
    fields.update(labels=orjson.loads(row["labels"]), detail=orjson.loads(row["detail"]))
    return fields


def _csv(lines: Iterable[Sequence[Any]], delimiter: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(lines)
    return text.getvalue().encode()
