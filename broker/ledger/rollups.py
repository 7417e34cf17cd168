"""Spend by UTC hour, day and month, written in the transaction that writes the ledger rows.

Labels can differ on every task, and sessions are as many, so both stay out of the main totals. A row with either is
added up a second time, with them.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import add, attrgetter
from typing import Any, Literal
from zoneinfo import ZoneInfo

import orjson

from broker.ledger.budgets import window
from broker.store import Db, marks

Grain = Literal["hour", "day", "month"]
Totals = dict[tuple[Any, ...], Sequence[int]]
"""From a grain, whether labels are kept, a start and the dimensions, to the measures."""

UTC = ZoneInfo("UTC")
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
NO_LABELS = "{}"
DIMENSIONS = (
    "type",
    "basis",
    "principal",
    "team",
    "cost_centre",
    "kind",
    "executor",
    "model",
    "provider",
    "tool",
    "payers",
    "client",
    "repo",
    "session",
    "labels",
)
SUMS = ("cost", "input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
MEASURES = (*SUMS, "charges")

_ADDED = slice(DIMENSIONS.index("client"), DIMENSIONS.index("labels"))
_COLUMNS = ("id", "grain", "labelled", "start_ms", *DIMENSIONS, *MEASURES)
_UPSERT = (
    f"INSERT INTO rollups ({', '.join(_COLUMNS)}) VALUES ({marks(_COLUMNS)}) "
    "ON CONFLICT (grain, labelled, start_ms, id) DO UPDATE SET "
    + ", ".join(f"{name} = rollups.{name} + excluded.{name}" for name in MEASURES)
)
_dimensions_of, _sums_of = attrgetter(*DIMENSIONS), attrgetter(*SUMS)


def month_of(at_ms: int) -> tuple[int, int]:
    return window("month", UTC, at_ms - at_ms % DAY_MS)


def add_up(totals: Totals, entries: Iterable[tuple[int, tuple[str, ...], Sequence[int]]]) -> Totals:
    """Takes the start of an hour, the dimensions and the measures of each entry."""
    hours: Totals = {}
    for hour_ms, dimensions, measures in entries:
        _add(hours, (hour_ms, *dimensions), measures)
    for (hour_ms, *plain, session, labels), measures in hours.items():
        for grain, start_ms in ("hour", hour_ms), ("day", hour_ms - hour_ms % DAY_MS), ("month", month_of(hour_ms)[0]):
            _add(totals, (grain, 0, start_ms, *plain, "", NO_LABELS), measures)
            if session or labels != NO_LABELS:
                _add(totals, (grain, 1, start_ms, *plain, session, labels), measures)
    return totals


def _add(totals: Totals, key: tuple[Any, ...], measures: Sequence[int]) -> None:
    known = totals.get(key)
    totals[key] = tuple(map(add, known, measures)) if known else measures


def write(db: Db, rows: list[Any]) -> None:
    """For `db.at_commit`, with ledger rows."""
    entries = ((row.at_ms - row.at_ms % HOUR_MS, _dimensions_of(row), (*_sums_of(row), 1)) for row in rows)
    db.many(_UPSERT, [(_id(key[3:]), *key, *measures) for key, measures in add_up({}, entries).items()])


@lru_cache(8192)
def _id(dimensions: tuple[str, ...]) -> int:
    """Keeps the table's index narrow. Without a client, a repository or a session, it is the id that format 1 gave."""
    if not any(dimensions[_ADDED]):
        dimensions = dimensions[: _ADDED.start] + dimensions[_ADDED.stop :]
    return int.from_bytes(hashlib.blake2b(orjson.dumps(dimensions), digest_size=8).digest(), signed=True)
