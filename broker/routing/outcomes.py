"""The roll-up behind the outcomes report."""

from collections import Counter
from collections.abc import Mapping, Sequence

from broker.journal.tasks import Task
from broker.store import Db, Row, Where, marks

DAY_MS = 86_400_000
DIMENSIONS = ("kind", "executor", "model", "team")
KEY = ("day_ms", "team", "principal", "kind", "executor", "model")
SUMS = (
    *("attempts", "verified", "unverified", "rejected", "cost", "failed_cost", "duration_ms"),
    *("feedback_accepted", "feedback_refused"),
)
_UPSERT = (
    f"INSERT INTO outcomes ({', '.join(KEY + SUMS)}) VALUES ({marks(KEY + SUMS)}) ON CONFLICT ({', '.join(KEY)}) "
    f"DO UPDATE SET {', '.join(f'{name} = outcomes.{name} + excluded.{name}' for name in SUMS)}"
)

Key = tuple[int, str, str, str, str, str]


def add(db: Db, task: Task, at_ms: int, amounts: Mapping[str, int]) -> None:
    key = (at_ms - at_ms % DAY_MS, task.team, task.principal, task.kind, task.executor, task.progress.model)
    db.at_commit(_write, (key, amounts))


def _write(db: Db, entries: list[tuple[Key, Mapping[str, int]]]) -> None:
    totals: dict[Key, Counter[str]] = {}
    for key, amounts in entries:
        totals.setdefault(key, Counter()).update(amounts)
    db.many(_UPSERT, [(*key, *(total[name] for name in SUMS)) for key, total in totals.items()])


def report(db: Db, where: Where, by: Sequence[str]) -> list[Row]:
    assert set(by) <= set(DIMENSIONS)
    columns, sums = ", ".join(by), ", ".join(f"CAST(SUM({name}) AS BIGINT) AS {name}" for name in SUMS)
    return db.all(
        f"SELECT {columns}, {sums} FROM outcomes WHERE {where} GROUP BY {columns} ORDER BY {columns}", *where.params
    )
