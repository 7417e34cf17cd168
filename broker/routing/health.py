"""A circuit breaker for each executor, on this node.

It only moves an executor to the back of a route. Callers can cause errors, and must not be able to shut one off.
"""

from collections import Counter

from broker.store import Db, Row
from broker.util import clock
from broker.util.redaction import redact

FAILURES_TO_OPEN = 3
PROBE_INTERVAL_MS = 30_000
MAX_ERROR_CHARS = 1000


class Health:
    """Which executors' latest attempts have failed."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._next_probe_ms: dict[str, int] = {}
        self._next_clearing_ms: dict[str, int] = {}

    def is_healthy(self, name: str) -> bool:
        return self._failures[name] < FAILURES_TO_OPEN

    def is_probe_due(self, name: str) -> bool:
        return clock.now_ms() >= self._next_probe_ms.get(name, 0)

    def chosen(self, name: str) -> None:
        """A task that goes to an unhealthy executor is its probe."""
        if not self.is_healthy(name):
            self._next_probe_ms[name] = clock.now_ms() + PROBE_INTERVAL_MS

    def record(self, name: str, *, worked: bool) -> bool:
        """Returns whether this changed the executor's health."""
        was_healthy = self.is_healthy(name)
        self._failures[name] = 0 if worked else self._failures[name] + 1
        self.chosen(name)
        return self.is_healthy(name) != was_healthy

    def store_failure(self, db: Db, name: str, task_id: str, error: str) -> None:
        """For people to read, on any node and after a restart. Routing goes by this node's own count."""
        self._next_clearing_ms.pop(name, None)
        db.run(
            "INSERT INTO executor_failures (executor, failures, at_ms, task_id, error) VALUES (?, 1, ?, ?, ?) "
            "ON CONFLICT (executor) DO UPDATE SET failures = executor_failures.failures + 1, "
            "at_ms = excluded.at_ms, task_id = excluded.task_id, error = excluded.error",
            *(name, clock.now_ms(), task_id, redact(error)[:MAX_ERROR_CHARS].replace("\0", " ")),
        )

    def store_success(self, db: Db, name: str) -> None:
        """Only now and then while all is well, since this is on the path of every task."""
        if (now := clock.now_ms()) >= self._next_clearing_ms.get(name, 0):
            self._next_clearing_ms[name] = now + PROBE_INTERVAL_MS
            db.run("DELETE FROM executor_failures WHERE executor = ?", name)
            db.run(
                "INSERT INTO executor_successes (executor, at_ms) VALUES (?, ?) "
                "ON CONFLICT (executor) DO UPDATE SET at_ms = excluded.at_ms",
                *(name, now),
            )


def failing(db: Db) -> dict[str, Row]:
    return {row["executor"]: row for row in db.all("SELECT * FROM executor_failures")}


def last_worked_ms(db: Db) -> dict[str, int]:
    return {row["executor"]: row["at_ms"] for row in db.all("SELECT * FROM executor_successes")}
