"""Dispatch for a single server. A task that has no slot is a queued row, with nothing of it in memory."""

import asyncio
import logging
from itertools import islice

from broker.journal import tasks, workload
from broker.ledger import holds
from broker.ledger.budgets import FOREVER_MS
from broker.routing.capacity import Capacity
from broker.runtime import Runtime, RuntimeRef
from broker.store import IN_DOUBT, Store, StoreUnavailable
from broker.tasks.dispatch import Worker

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.5
MAX_RETRY_S = 30
MAX_LOOKED_UP = 500

Queue = tuple[str, str]
"""An executor and a lane."""


class EmbeddedDispatcher:
    """Lanes take turns, each with its oldest task first, so that one team's burst cannot starve another."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, capacity: Capacity) -> None:
        self._store, self._runtime_ref, self._capacity = store, runtime_ref, capacity
        self._running: dict[str, asyncio.Task[None]] = {}
        self._queues: dict[Queue, str] = {}
        """Those that may have tasks, in the order of their turns, each with the last id taken from it."""
        self._announced: dict[str, None] = {}
        """Tasks whose queue has not been looked up yet."""
        self._expected: set[str] = set()
        """Running tasks whose first notice is still to come, and says nothing new."""
        self._requeued: set[str] = set()
        """Running tasks that are queued again already."""
        self._may_have_missed_notices = False
        self._scheduler: asyncio.Task[None] | None = None
        self._stopping = False

    async def start(self, worker: Worker) -> None:
        """This is the only server on its store, so whatever is unfinished was left by a dead one."""
        self._worker = worker
        await self._store.write(holds.abandon, expired_by_ms=FOREVER_MS)
        self._store.subscribe(tasks.QUEUED, self._on_queued)
        self._store.subscribe(IN_DOUBT, self._on_doubt)
        await self._find_all()
        self._schedule()

    def expect(self, task_id: str, executor: str) -> None:
        """Starts on it now if nothing is ahead of it, so that its claim shares the commit that accepts it."""
        is_next = not self._scheduler and all(name != executor for name, _ in self._queues)
        if is_next and self._has_room(executor):
            self._expected.add(task_id)
            self._begin(task_id, executor)

    def configure(self, runtime: Runtime) -> None:
        self._schedule()

    async def drain(self) -> None:
        self._stopping = True
        if self._running:
            await asyncio.wait(self._running.values())

    async def stop(self) -> None:
        self._stopping = True
        unfinished = [*self._running.values(), *filter(None, [self._scheduler])]
        for work in unfinished:
            work.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)

    def _on_queued(self, task_id: str) -> None:
        if task_id in self._expected:
            self._expected.remove(task_id)
        elif task_id in self._running:
            self._requeued.add(task_id)
        else:
            self._announced[task_id] = None
            self._schedule()

    def _on_doubt(self, _: str) -> None:
        self._may_have_missed_notices = True
        self._expected.clear()
        self._schedule()

    def _schedule(self) -> None:
        has_work = self._queues or self._announced or self._may_have_missed_notices
        if has_work and not (self._scheduler or self._stopping):
            self._scheduler = asyncio.create_task(self._keep_scheduling())

    async def _keep_scheduling(self) -> None:
        """Each step awaits the store, so it ends only when a look at everything finds nothing to do."""
        while not self._stopping:
            try:
                if self._may_have_missed_notices:
                    await asyncio.sleep(FIRST_RETRY_S)
                    await self._find_all()
                elif self._announced:
                    await self._look_up_announced()
                elif queue := next((queue for queue in self._queues if self._has_room(queue[0])), None):
                    await self._take_turn(queue)
                else:
                    break
            except StoreUnavailable:
                self._may_have_missed_notices = True
        self._scheduler = None

    async def _find_all(self) -> None:
        self._may_have_missed_notices = False
        # As a write, it comes after any batch that is in doubt.
        running, queues = await self._store.write(lambda db: (workload.running(db), workload.queues(db)))
        self._queues |= dict.fromkeys(queues, "")
        for row in running:
            self._resume(row["id"], row["executor"])

    async def _look_up_announced(self) -> None:
        task_ids = list(islice(self._announced, MAX_LOOKED_UP))
        for task_id in task_ids:
            del self._announced[task_id]
        for row in await self._store.read(workload.runnable, task_ids):
            if row["status"] == "running":
                self._resume(row["id"], row["executor"])
            else:
                # A task that has waited is older than those that were last taken.
                self._queues[row["executor"], row["lane"]] = ""

    async def _take_turn(self, queue: Queue) -> None:
        task_id = await self._store.read(workload.next_in_queue, *queue, self._queues[queue])
        if task_id in self._running:
            # Its claim is on its way, or its last run is just closing, and will announce it.
            self._queues[queue] = task_id
        elif task_id is None:
            del self._queues[queue]
        elif self._has_room(queue[0]):
            del self._queues[queue]
            self._queues[queue] = task_id
            self._begin(task_id, queue[0])

    def _resume(self, task_id: str, executor: str) -> None:
        """A task that was left running had a slot then, and gets it back without waiting."""
        if task_id not in self._running and not self._stopping:
            self._begin(task_id, executor)

    def _has_room(self, executor: str) -> bool:
        runtime = self._runtime_ref.current
        # A task whose executor has left the config is run only to be failed.
        is_full = executor in runtime.executors and self._capacity.is_full(runtime.executors[executor])
        return len(self._running) < runtime.config.max_running_tasks and not (is_full or self._stopping)

    def _begin(self, task_id: str, executor: str) -> None:
        self._capacity.running[executor] += 1
        self._running[task_id] = asyncio.create_task(self._see_through(task_id, executor))

    async def _see_through(self, task_id: str, executor: str) -> None:
        delay_s = FIRST_RETRY_S
        while True:
            try:
                has_run = await self._worker.work(task_id, executor)
                break
            except Exception:
                log.exception("a task will be taken up again", extra={"task_id": task_id, "delay_s": delay_s})
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, MAX_RETRY_S)
        del self._running[task_id]
        self._capacity.running[executor] -= 1
        self._expected.discard(task_id)
        # One that has not run may be queued for another executor, under a notice that was taken for the expected one.
        if task_id in self._requeued or not has_run:
            self._requeued.discard(task_id)
            self._announced[task_id] = None
        self._schedule()
