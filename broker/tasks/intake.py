"""Back-pressure: a node that is stopping, or whose queue is full, takes no new task."""

import time

from broker.errors import BrokerError
from broker.live import Live
from broker.store import Db

RECOUNT_S = 1.0


class Intake:
    def __init__(self, live: Live) -> None:
        self.draining = False
        self._live = live
        self._queued, self._recount_at, self._is_full = 0, 0.0, False

    def require_open(self) -> None:
        if self.draining:
            raise BrokerError(503, "draining", "This node is stopping. Try again.", retry_after_s=1)

    def admit(self, db: Db) -> None:
        """Counting takes as long as the queue is, so between counts every new task is taken to be still queued."""
        self.require_open()
        most = self._live.config.max_queued_tasks
        if time.monotonic() >= self._recount_at or (self._queued >= most and not self._is_full):
            self._queued = db.all("SELECT COUNT(*) AS n FROM tasks WHERE status = 'queued'")[0]["n"]
            self._recount_at, self._is_full = time.monotonic() + RECOUNT_S, self._queued >= most
        if self._queued >= most:
            detail = f"{most} tasks are queued. Try again later, or have an admin add nodes or raise max_queued_tasks."
            raise BrokerError(503, "queue_full", detail, retry_after_s=5)
        self._queued += 1
