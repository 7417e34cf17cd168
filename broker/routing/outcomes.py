"""The roll-up behind the outcomes report."""

from collections import Counter
from collections.abc import Mapping, Sequence

from broker.ledger.reports import whole_days
from broker.ledger.rollups import DAY_MS, month_of
from broker.store import Db, Row, Where, marks
from broker.tasks.state import Task

DIMENSIONS = ("kind", "executor", "model", "team")
KEY = ("grain", "start_ms", "team", "principal", "kind", "executor", "model")
SUMS = (
    *("attempts", "verified", "unverified", "rejected", "cost", "failed_cost", "duration_ms"),
    *("feedback_accepted", "feedback_refused", "estimated"),
    *("delivery_cost", "opened", "merged", "closed"),
)
_UPSERT = (
    f"INSERT INTO outcomes ({', '.join(KEY + SUMS)}) VALUES ({marks(KEY + SUMS)}) ON CONFLICT ({', '.join(KEY)}) "
    f"DO UPDATE SET {', '.join(f'{name} = outcomes.{name} + excluded.{name}' for name in SUMS)}"
)

Key = tuple[str, int, str, str, str, str, str]


def add(db: Db, task: Task, at_ms: int, amounts: Mapping[str, int]) -> None:
    dimensions = (task.team, task.principal, task.kind, task.executor, task.state.model)
    db.at_commit(_write, (("day", at_ms - at_ms % DAY_MS, *dimensions), amounts))
    db.at_commit(_write, (("month", month_of(at_ms)[0], *dimensions), amounts))


def _write(db: Db, entries: list[tuple[Key, Mapping[str, int]]]) -> None:
    totals: dict[Key, Counter[str]] = {}
    for key, amounts in entries:
        totals.setdefault(key, Counter()).update(amounts)
    db.many(_UPSERT, [(*key, *(total[name] for name in SUMS)) for key, total in totals.items()])


def report(db: Db, where: Where, by: Sequence[str], start_ms: int, end_ms: int) -> list[Row]:
    assert set(by) <= set(DIMENSIONS)
    pieces = [piece for piece in whole_days(start_ms, end_ms) if piece.start_ms != piece.end_ms]
    columns, sums = ", ".join(by), ", ".join(f"CAST(SUM(sign * {name}) AS BIGINT) AS {name}" for name in SUMS)
    parts = [
        f"SELECT *, {1 if piece.start_ms < piece.end_ms else -1} AS sign FROM outcomes "
        f"WHERE grain = ? AND start_ms >= ? AND start_ms < ? AND {where}"
        for piece in pieces
    ]
    rows = db.all(
        f"SELECT {columns}, {sums} FROM ({' UNION ALL '.join(parts)}) AS pieces GROUP BY {columns} ORDER BY {columns}",
        *(value for grain, *span in pieces for value in (grain, *sorted(span), *where.params)),
    )
    return [row for row in rows if any(row[name] for name in SUMS)]


def endings_since(db: Db, start_ms: int) -> list[Row]:
    """Read from the ledger's own rows, so keep the period short."""
    return db.all(
        "SELECT executor, stop_reason, outcome, COUNT(*) AS attempts FROM ledger "
        "WHERE at_ms >= ? AND type = 'outcome' AND stop_reason <> '' GROUP BY executor, stop_reason, outcome",
        start_ms,
    )
