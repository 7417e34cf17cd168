"""Gets the runner called at least once for every queued task, in this process."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from broker.journal import tasks
from broker.ledger import holds
from broker.ledger.budgets import FOREVER_MS
from broker.live import Live
from broker.store import Db, Store

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.5
LONGEST_RETRY_S = 30


class EmbeddedDispatcher:
    def __init__(self, store: Store, live: Live, work: Callable[[str], Awaitable[None]]) -> None:
        self._store, self._live, self._work = store, live, work
        self._queued: dict[str, None] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._again: set[str] = set()
        self._stopping = False

    async def start(self) -> None:
        """This is the only server on its store, so whatever is unfinished was left by a dead one."""
        await self._store.write(holds.abandon, expired_by_ms=FOREVER_MS)
        self._store.subscribe(tasks.QUEUED, self.dispatch)
        for task_id in await self._store.report(_unfinished):
            self.dispatch(task_id)

    async def stop(self) -> None:
        """Leaves running tasks as a crash would, for the next start to resume."""
        self._stopping = True
        for running in self._running.values():
            running.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def dispatch(self, task_id: str) -> None:
        if task_id in self._running:
            self._again.add(task_id)
        else:
            self._queued[task_id] = None
            self._fill_slots()

    def _fill_slots(self) -> None:
        while self._queued and len(self._running) < self._live.config.max_running_tasks and not self._stopping:
            task_id = next(iter(self._queued))
            del self._queued[task_id]
            self._running[task_id] = asyncio.create_task(self._see_through(task_id))

    async def _see_through(self, task_id: str) -> None:
        delay_s = FIRST_RETRY_S
        while True:
            try:
                await self._work(task_id)
                break
            except Exception:
                log.exception("a task will be taken up again", extra={"task_id": task_id, "delay_s": delay_s})
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, LONGEST_RETRY_S)
        del self._running[task_id]
        if task_id in self._again:
            self._again.remove(task_id)
            self._queued[task_id] = None
        self._fill_slots()


def _unfinished(db: Db) -> list[str]:
    return [row["id"] for row in db.all("SELECT id FROM tasks WHERE status IN ('queued', 'running') ORDER BY id")]
