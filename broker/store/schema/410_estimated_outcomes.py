"""Gives the outcomes report the part of its cost that is estimated."""

from collections import Counter
from datetime import UTC, datetime

from broker.store.db import Db

DAY_MS = 86_400_000
DIMENSIONS = ("team", "principal", "kind", "executor", "model")
ESTIMATES = f"""
SELECT ending.at_ms, {", ".join(f"ending.{name}" for name in DIMENSIONS)}, charge.cost FROM ledger AS charge
JOIN ledger AS ending ON ending.task_id = charge.task_id AND ending.attempt = charge.attempt AND ending.seq > charge.seq
WHERE charge.basis = 'estimated' AND charge.task_id <> '' AND ending.type = 'outcome'
"""


def migrate(db: Db) -> None:
    db.run("ALTER TABLE outcomes ADD COLUMN estimated BIGINT NOT NULL DEFAULT 0")
    totals: Counter[tuple[object, ...]] = Counter()
    for rows in db.scan(ESTIMATES, 1000):
        for row in rows:
            day_ms = row["at_ms"] - row["at_ms"] % DAY_MS
            month_ms = day_ms - (datetime.fromtimestamp(day_ms / 1000, UTC).day - 1) * DAY_MS
            for period in ("day", day_ms), ("month", month_ms):
                totals[*period, *(row[name] for name in DIMENSIONS)] += row["cost"]
    key = " AND ".join(f"{name} = ?" for name in ("grain", "start_ms", *DIMENSIONS))
    db.many(f"UPDATE outcomes SET estimated = ? WHERE {key}", [(cost, *of) for of, cost in totals.items()])
