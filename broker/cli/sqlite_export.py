"""Builds a SQLite file for Datasette from a JSON Lines export, so that it holds just what the caller may read."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson
from sqlite_utils import Database

from broker.errors import SetupError
from broker.schemas.books import LedgerRowView

COLUMNS: dict[str, Any] = {
    **{name: int if field.annotation is int else str for name, field in LedgerRowView.model_fields.items()},
    "cost_usd": float,
    "cost_nano_usd": int,
}
INDEXED = ("at", "team", "principal", "kind", "executor", "model", "task_id")
OUTCOMES = """
INSERT INTO outcomes SELECT seq, at, task_id, attempt, team, principal, kind, executor, model, outcome, stop_reason,
    json_extract(detail, '$.attempt_cost_usd'), json_extract(detail, '$.duration_ms'), labels
FROM ledger WHERE type = 'outcome' AND stop_reason <> ''
"""
OUTCOME_COLUMNS = {
    **{name: COLUMNS[name] for name in ("seq", "at", "task_id", "attempt", "team", "principal", "kind", "executor")},
    "model": str,
    "outcome": str,
    "stop_reason": str,
    "cost_usd": float,
    "duration_ms": int,
    "labels": str,
}


def save(chunks: Iterable[bytes], output: Path) -> None:
    """The file appears, or replaces an older one, only once it is whole."""
    if output.exists() and not output.is_file():
        raise SetupError(f"A SQLite file cannot be written to {output}. Name a regular file.")
    try:
        with TemporaryDirectory(prefix=f".{output.name}.", dir=output.resolve().parent) as folder:
            draft = Path(folder) / "draft.db"
            with closing(Database(draft, execute_plugins=False)) as db, db.atomic():
                _fill(db, chunks)
            draft.replace(output.resolve())
    except (OSError, sqlite3.OperationalError) as error:
        raise SetupError(f"{output} cannot be written ({error}). Give another path.") from None


def _fill(db: Database, chunks: Iterable[bytes]) -> None:
    ledger = db.create_table("ledger", COLUMNS, pk="seq")
    ledger.insert_all(map(_row, _lines(chunks)))
    outcomes = db.create_table("outcomes", OUTCOME_COLUMNS, pk="seq", foreign_keys=[("seq", "ledger", "seq")])
    db.execute(OUTCOMES)
    for column in INDEXED:
        ledger.create_index([column])
        outcomes.create_index([column])


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def _row(line: bytes) -> dict[str, Any]:
    row = orjson.loads(line)
    # A newer broker may send more fields than this command knows.
    return {name: row.get(name) for name in COLUMNS} | {"cost_nano_usd": int(Decimal(row["cost_usd"]).scaleb(9))}
