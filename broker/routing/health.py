"""A circuit breaker for each executor, on this node.

It only moves an executor to the back of a route. Callers can cause errors, and must not be able to shut one off.
"""

from collections import Counter

from broker.util import clock

FAILURES_TO_OPEN = 3
PROBE_INTERVAL_MS = 30_000


class Health:
    """Which executors' latest attempts have failed."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._next_probe_ms: dict[str, int] = {}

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
