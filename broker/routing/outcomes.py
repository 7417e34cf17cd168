"""The roll-up behind the outcomes report."""

from collections import Counter
from collections.abc import Mapping, Sequence

from broker.journal.tasks import Task
from broker.ledger.rollups import month_of
from broker.store import Db, Row, Where, marks

DAY_MS = 86_400_000
DIMENSIONS = ("kind", "executor", "model", "team")
KEY = ("grain", "start_ms", "team", "principal", "kind", "executor", "model")
SUMS = (
    *("attempts", "verified", "unverified", "rejected", "cost", "failed_cost", "duration_ms"),
    *("feedback_accepted", "feedback_refused"),
)
_UPSERT = (
    f"INSERT INTO outcomes ({', '.join(KEY + SUMS)}) VALUES ({marks(KEY + SUMS)}) ON CONFLICT ({', '.join(KEY)}) "
    f"DO UPDATE SET {', '.join(f'{name} = outcomes.{name} + excluded.{name}' for name in SUMS)}"
)

Key = tuple[str, int, str, str, str, str, str]


def add(db: Db, task: Task, at_ms: int, amounts: Mapping[str, int]) -> None:
    dimensions = (task.team, task.principal, task.kind, task.executor, task.progress.model)
    db.at_commit(_write, (("day", at_ms - at_ms % DAY_MS, *dimensions), amounts))
    db.at_commit(_write, (("month", month_of(at_ms)[0], *dimensions), amounts))


def _write(db: Db, entries: list[tuple[Key, Mapping[str, int]]]) -> None:
    totals: dict[Key, Counter[str]] = {}
    for key, amounts in entries:
        totals.setdefault(key, Counter()).update(amounts)
    db.many(_UPSERT, [(*key, *(total[name] for name in SUMS)) for key, total in totals.items()])


def report(db: Db, where: Where, by: Sequence[str], start_ms: int, end_ms: int) -> list[Row]:
    """Whole months come from their own sums, and the days before and after them from the days'."""
    assert set(by) <= set(DIMENSIONS)
    first_ms = min(month_of(start_ms - DAY_MS)[1], end_ms)
    last_ms = max(month_of(end_ms)[0], first_ms)
    pieces = (("day", start_ms, first_ms), ("month", first_ms, last_ms), ("day", last_ms, end_ms))
    piece = f"SELECT * FROM outcomes WHERE grain = ? AND start_ms >= ? AND start_ms < ? AND {where}"
    columns, sums = ", ".join(by), ", ".join(f"CAST(SUM({name}) AS BIGINT) AS {name}" for name in SUMS)
    return db.all(
        f"SELECT {columns}, {sums} FROM ({' UNION ALL '.join([piece] * 3)}) AS pieces "
        f"GROUP BY {columns} ORDER BY {columns}",
        *(value for bounds in pieces for value in (*bounds, *where.params)),
    )
