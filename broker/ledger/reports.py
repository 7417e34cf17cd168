"""Reading the ledger. Sums come from the roll-ups, and from rows only for what is left of an hour."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise
from math import ceil
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import orjson

from broker.errors import BrokerError
from broker.ledger.budgets import FOREVER_MS, window
from broker.ledger.rollups import DAY_MS, HOUR_MS, MEASURES, NO_LABELS, SUMS, UTC, Grain, month_of
from broker.store import Db, Row, Where
from broker.util import clock
from broker.util.jsontext import dumps

COLUMNS = (
    "team",
    "cost_centre",
    "principal",
    "kind",
    "executor",
    "model",
    "provider",
    "tool",
    "type",
    "basis",
    "client",
    "repo",
)
PERIODS = ("day", "week", "month")
DIMENSIONS = (*COLUMNS, *PERIODS, "session", "label")
LABEL = "label:"
LABEL_KEYS = "label_keys"
"""A dimension for finding which keys are in use."""
BASES = ("metered", "reported", "flat", "estimated")
FIGURES = (*MEASURES, *BASES)
MAX_GROUPS = 100_000
ROWS_PER_GROUP = 10
"""Room for a query to give several rows for a group, since it also splits by basis and by whole sets of labels."""
MAX_PERIODS = 4000

Sums = dict[tuple[str, ...], list[int]]
"""From the values of the dimensions to the FIGURES."""


@dataclass(frozen=True)
class Selection:
    """Some of the ledger."""

    where: Where = field(default_factory=Where)
    """Over COLUMNS only."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """An empty value picks the rows without that label."""
    start_ms: int = 0
    end_ms: int = FOREVER_MS
    session: str | None = None
    """In the roll-ups, sessions are kept with the labels."""

    def narrowed(self, *, by_labels: bool = True) -> Where:
        where = Where().add(str(self.where), *self.where.params).add("session = ?", self.session if by_labels else None)
        for key, value in self.labels.items() if by_labels else ():
            # Labels are stored as compact JSON, in which a quote inside a string is always escaped.
            text = f"{dumps(key)}:{dumps(value) if value else ''}"
            found = "REPLACE(labels, ?, '') <> labels OR REPLACE(labels, ?, '') <> labels"
            where.add(found if value else f"NOT ({found})", "{" + text, "," + text)
        return where

    def rows(self) -> Where:
        where = self.narrowed().add("at_ms >= ?", self.start_ms or None)
        return where.add("at_ms < ?", self.end_ms if self.end_ms < FOREVER_MS else None)


class Piece(NamedTuple):
    """A stretch of time that one query reads. If it ends before it starts, it is taken away."""

    source: Grain | Literal["rows"]
    start_ms: int
    end_ms: int


def page(db: Db, where: Where, limit: int) -> list[Row]:
    return db.all(f"SELECT * FROM ledger WHERE {where} ORDER BY seq LIMIT ?", *where.params, limit)


def row_sums(db: Db, where: Where) -> dict[str, int]:
    summed = ", ".join(f"CAST(COALESCE(SUM({name}), 0) AS BIGINT) AS {name}" for name in SUMS)
    return dict(db.all(f"SELECT {summed} FROM ledger WHERE {where}", *where.params)[0])


def spend(db: Db, selection: Selection, by: Sequence[str], zone: ZoneInfo = UTC) -> Sums:
    """`by` holds DIMENSIONS, and `label:KEY`."""
    first_ms, last_ms = extent(db)
    # Whole months round the data change no sum, and need the fewest queries.
    start_ms = max(selection.start_ms, month_of(max(first_ms - DAY_MS, 0))[0])
    end_ms = min(selection.end_ms, month_of(last_ms + DAY_MS)[1])
    others = [name for name in by if name not in PERIODS]
    bounds = _bounds(start_ms, end_ms, [name for name in by if name in PERIODS], zone)
    edges = [_read(db, selection, others, _from_midnight(bound)) for bound in bounds]
    found: Sums = {}
    for (start_ms, end_ms), (before, after) in zip(pairwise(bounds), pairwise(edges), strict=True):
        sums = _read(db, selection, others, whole_days(_nearest(start_ms, DAY_MS), _nearest(end_ms, DAY_MS)))
        for sign, edge in (-1, before), (1, after):
            for key, figures in edge.items():
                _add(sums, key, figures, sign)
        day = clock.to_datetime(start_ms).astimezone(zone).date()
        dates = {"day": str(day), "week": str(day - timedelta(day.weekday())), "month": str(day)[:7]}
        for key, figures in sums.items():
            if any(figures):
                values = iter(key)
                _add(found, tuple(dates.get(name) or next(values) for name in by), figures)
        _limit_groups(len(found))
    return found


def extent(db: Db) -> tuple[int, int]:
    [row] = db.all("SELECT (SELECT MIN(at_ms) FROM ledger) AS first_ms, (SELECT MAX(at_ms) FROM ledger) AS last_ms")
    return row["first_ms"] or 0, row["last_ms"] or 0


def _bounds(start_ms: int, end_ms: int, periods: Sequence[str], zone: ZoneInfo) -> list[int]:
    bounds = [start_ms]
    while bounds[-1] < end_ms:
        bounds.append(min([end_ms, *(window(per, zone, bounds[-1])[1] for per in periods)]))  # type: ignore[arg-type]
        if len(bounds) > MAX_PERIODS:
            raise BrokerError(422, "report_too_large", f"That is over {MAX_PERIODS} periods. Give `from` and `to`.")
    return bounds


def _nearest(at_ms: int, step_ms: int) -> int:
    return (at_ms + step_ms // 2) // step_ms * step_ms


def _from_midnight(at_ms: int) -> list[Piece]:
    hour_ms = _nearest(at_ms, HOUR_MS)
    return [Piece("hour", _nearest(at_ms, DAY_MS), hour_ms), Piece("rows", hour_ms, at_ms)]


def whole_days(start_ms: int, end_ms: int) -> list[Piece]:
    def nearest_month(at_ms: int) -> int:
        return min(month_of(at_ms), key=lambda bound: abs(bound - at_ms))

    first, last = nearest_month(start_ms), nearest_month(end_ms)
    if abs(first - start_ms) + abs(end_ms - last) + DAY_MS >= end_ms - start_ms:
        return [Piece("day", start_ms, end_ms)]
    return [Piece("day", start_ms, first), Piece("month", first, last), Piece("day", last, end_ms)]


def _read(db: Db, selection: Selection, by: Sequence[str], pieces: Sequence[Piece]) -> Sums:
    columns = [name for name in by if not name.startswith(("label", "session"))]
    splits_labels = len(columns) < len(by)
    details = ["labels", "session"] if "session" in by else ["labels"]
    sums: Sums = {}
    for piece in pieces:
        if piece.start_ms == piece.end_ms:
            continue
        for sign, where, with_labels in _sources(selection, piece, splits_labels):
            grouped = ", ".join(dict.fromkeys([*columns, "basis", *details * with_labels]))
            summed = ", ".join(f"CAST(SUM({name}) AS BIGINT) AS {name}" for name in SUMS)
            table, charges = ("ledger", "COUNT(*)") if piece.source == "rows" else ("rollups", "SUM(charges)")
            rows = db.all(
                f"SELECT {grouped}, {summed}, CAST({charges} AS BIGINT) AS charges FROM {table} "
                f"WHERE {where} GROUP BY {grouped} LIMIT ?",
                *where.params,
                MAX_GROUPS * ROWS_PER_GROUP + 1,
            )
            _limit_groups(ceil(len(rows) / ROWS_PER_GROUP))
            for row in rows:
                figures = [row[name] for name in MEASURES] + [0, 0, 0, 0]
                figures[FIGURES.index(row["basis"])] = row["cost"]
                if splits_labels:
                    labels = orjson.loads(row["labels"] if with_labels else NO_LABELS)
                    values = {"session": "", **row}
                    key = tuple([values[name] if name in values else _label(labels, name) for name in by])
                else:
                    key = tuple([row[name] for name in by])
                _add(sums, key, figures, sign)
    return sums


def _label(labels: Mapping[str, str], dimension: str) -> str:
    if dimension == LABEL_KEYS:
        return " ".join(labels)
    if dimension.startswith(LABEL):
        return labels.get(dimension.removeprefix(LABEL), "")
    return ", ".join(f"{key}={value}" for key, value in labels.items())


def _sources(selection: Selection, piece: Piece, splits_labels: bool) -> Iterator[tuple[int, Where, bool]]:
    """The sign and the conditions of each query, and whether it groups by labels."""
    sign = 1 if piece.start_ms < piece.end_ms else -1
    span = sorted((piece.start_ms, piece.end_ms))

    def rolled_up(labelled: int, by_labels: bool) -> Where:
        where = selection.narrowed(by_labels=by_labels).add("grain = ? AND labelled = ?", piece.source, labelled)
        return where.add("start_ms >= ? AND start_ms < ?", *span)

    if piece.source == "rows":
        yield sign, selection.narrowed().add("type <> 'outcome' AND at_ms >= ? AND at_ms < ?", *span), splits_labels
        return
    takes_unlabelled = not (selection.session or any(selection.labels.values()))
    if takes_unlabelled:
        yield sign, rolled_up(0, by_labels=False), False
    if splits_labels or selection.labels or selection.session is not None:
        yield sign, rolled_up(1, by_labels=True), splits_labels
        if takes_unlabelled:
            yield -sign, rolled_up(1, by_labels=False), False


def _add(sums: Sums, key: tuple[str, ...], figures: list[int], sign: int = 1) -> None:
    if known := sums.get(key):
        sums[key] = [old + sign * new for old, new in zip(known, figures, strict=True)]
    else:
        sums[key] = figures if sign > 0 else [-figure for figure in figures]


def _limit_groups(number: int) -> None:
    if number > MAX_GROUPS:
        detail = f"That is over {MAX_GROUPS:,} groups. Use fewer dimensions or a shorter time, or take an export."
        raise BrokerError(422, "report_too_large", detail)
