"""Gets the runner called at least once for every queued task, in this process."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice
from typing import Protocol

from broker.journal import tasks
from broker.ledger import holds
from broker.ledger.budgets import FOREVER_MS
from broker.live import Live
from broker.store import IN_DOUBT, Db, Store, StoreUnavailable, marks

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.5
LONGEST_RETRY_S = 30
SORTED_AT_ONCE = 500


class Dispatcher(Protocol):
    async def start(self) -> None: ...
    async def drain(self) -> None: ...
    async def stop(self) -> None: ...


class FairQueue:
    """Teams take turns, and each team's tasks go oldest first, so that one team's burst cannot starve another."""

    def __init__(self) -> None:
        self._lanes: dict[str, deque[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(self, lane: str, task_id: str) -> None:
        self._lanes.setdefault(lane, deque()).append(task_id)

    def pop(self) -> str:
        name = next(iter(self._lanes))
        lane = self._lanes.pop(name)
        if len(lane) > 1:
            self._lanes[name] = lane
        return lane.popleft()


class EmbeddedDispatcher:
    def __init__(self, store: Store, live: Live, work: Callable[[str], Awaitable[None]]) -> None:
        self._store, self._live, self._work = store, live, work
        self._queued: set[str] = set()
        self._arrived: dict[str, None] = {}
        """Queued, but not yet in a lane. A task's team is looked up only when it has to wait for a slot."""
        self._lanes = FairQueue()
        self._sorter: asyncio.Task[None] | None = None
        self._searcher: asyncio.Task[None] | None = None
        self._running: dict[str, asyncio.Task[None]] = {}
        self._again: set[str] = set()
        self._stopping = False

    async def start(self) -> None:
        """This is the only server on its store, so whatever is unfinished was left by a dead one."""
        await self._store.write(holds.abandon, expired_by_ms=FOREVER_MS)
        self._store.subscribe(tasks.QUEUED, self.dispatch)
        self._store.subscribe(IN_DOUBT, self._on_doubt)
        for task_id in await self._store.report(_unfinished):
            self.dispatch(task_id)

    async def drain(self) -> None:
        """Starts no more tasks, and returns once none is running."""
        self._stopping = True
        if self._running:
            await asyncio.wait(self._running.values())

    async def stop(self) -> None:
        """Leaves running tasks as a crash would, for the next start to resume."""
        self._stopping = True
        for chore in filter(None, (self._sorter, self._searcher)):
            chore.cancel()
        for running in self._running.values():
            running.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def dispatch(self, task_id: str) -> None:
        if task_id in self._running:
            self._again.add(task_id)
        elif not self._queued and self._has_room():
            self._begin(task_id)
        elif task_id not in self._queued and not self._stopping:
            self._queued.add(task_id)
            self._arrived[task_id] = None
            self._sorter = self._sorter or asyncio.create_task(self._sort_arrivals())

    def start_at_once(self, task_id: str) -> bool:
        """Unless others are ahead or the store is failing. The runner passes over a task that was not accepted."""
        if is_next := not (self._queued or self._searcher) and self._has_room():
            self._begin(task_id)
        return is_next

    def _on_doubt(self, _: str) -> None:
        if not self._stopping:
            self._searcher = self._searcher or asyncio.create_task(self._find_unannounced())

    async def _find_unannounced(self) -> None:
        while self._searcher:
            await asyncio.sleep(FIRST_RETRY_S)
            with suppress(StoreUnavailable):
                # As a write, it comes after the batch in doubt.
                for task_id in await self._store.write(_unfinished):
                    self.dispatch(task_id)
                self._searcher = None

    def _fill_slots(self) -> None:
        while self._lanes and self._has_room():
            self._queued.remove(task_id := self._lanes.pop())
            self._begin(task_id)

    def _has_room(self) -> bool:
        return len(self._running) < self._live.config.max_running_tasks and not self._stopping

    def _begin(self, task_id: str) -> None:
        self._running[task_id] = asyncio.create_task(self._see_through(task_id))

    async def _sort_arrivals(self) -> None:
        while arrived := list(islice(self._arrived, SORTED_AT_ONCE)):
            try:
                lanes = await self._store.read(_lanes_of, arrived)
            except StoreUnavailable:
                lanes = {}
            for task_id in arrived:
                del self._arrived[task_id]
                self._lanes.add(lanes.get(task_id, ""), task_id)
            self._fill_slots()
        self._sorter = None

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
            self.dispatch(task_id)
        self._fill_slots()


def _lanes_of(db: Db, task_ids: list[str]) -> dict[str, str]:
    rows = db.all(f"SELECT id, team, principal FROM tasks WHERE id IN ({marks(task_ids)})", *task_ids)
    return {row["id"]: tasks.lane(row["team"], row["principal"]) for row in rows}


def _unfinished(db: Db) -> list[str]:
    return [row["id"] for row in db.all("SELECT id FROM tasks WHERE status IN ('queued', 'running') ORDER BY id")]
