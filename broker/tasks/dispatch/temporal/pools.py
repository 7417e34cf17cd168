"""This node's Temporal workers: one for each executor that it runs."""

import asyncio
import logging
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from broker.config.operations import ClusterConfig
from broker.routing.router import Router
from broker.runtime import RuntimeRef
from broker.tasks import dispatch
from broker.tasks.dispatch.temporal.workflow import ACTIVITY, TaskWorkflow
from broker.tasks.placement import NotHere

log = logging.getLogger(__name__)

HEARTBEATS_PER_TIMEOUT = 4
GOODBYE_S = 3
MAX_OFFERS = 60
"""Temporal offers a task again every 5 s, so after about five minutes it waits no more for nodes to agree."""


def queue_of(cluster: ClusterConfig, executor: str) -> str:
    return f"{cluster.name}/{executor}"


class Pools:
    """Takes tasks from Temporal while their executor has a slot on this node."""

    def __init__(self, runtime_ref: RuntimeRef, router: Router, cluster: ClusterConfig) -> None:
        self._runtime_ref, self._cluster = runtime_ref, cluster
        self._capacity, self._nodes = router.capacity, router.nodes
        self._beat_s = cluster.heartbeat_timeout_s / HEARTBEATS_PER_TIMEOUT
        self._slots = asyncio.Semaphore(runtime_ref.current.config.max_running_tasks)
        self._workers: dict[str, tuple[Worker, asyncio.Task[None]]] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._closing: list[asyncio.Task[None]] | None = None

    def staff(self, client: Client, runner: dispatch.Worker) -> None:
        """Starts the workers that are missing."""
        self._runner = runner
        for name in self._runtime_ref.current.executors if self._closing is None else ():
            if name in self._workers and self._workers[name][1].done():
                log.error("a worker has failed", exc_info=self._workers.pop(name)[1].exception())
            if name not in self._workers and self._nodes.profile.runs(name):
                worker = self._worker(client, name)
                self._workers[name] = worker, asyncio.create_task(worker.run())

    async def drain(self) -> None:
        if self._closing is None:
            self._closing = [asyncio.create_task(worker.shutdown()) for worker, _ in self._workers.values()]
        while self._running:
            await asyncio.wait(self._running.values())

    async def stop(self) -> None:
        for running in self._running.values():
            running.cancel()
        await self.drain()
        # Temporal is told of the work given up, so that it need not wait for missed heartbeats.
        if self._closing:
            await asyncio.wait(self._closing, timeout=GOODBYE_S)

    def _worker(self, client: Client, name: str) -> Worker:
        most = self._runtime_ref.current.config.max_running_tasks
        return Worker(
            client,
            task_queue=queue_of(self._cluster, name),
            workflows=[TaskWorkflow],
            activities=[self._activity],
            max_concurrent_activities=min(most, self._runtime_ref.current.executors[name].max_running or most),
            max_heartbeat_throttle_interval=timedelta(seconds=self._beat_s / 2),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            graceful_shutdown_timeout=timedelta(days=1),
        )

    @activity.defn(name=ACTIVITY)
    async def _activity(self, task_id: str, executor: str) -> None:
        if self._closing is not None:
            raise ApplicationError("The node is stopping.")
        if task_id in self._running:
            raise _try_later("This node is still working on it.")
        is_overdue = activity.info().attempt > MAX_OFFERS
        work = self._running[task_id] = asyncio.create_task(self._take_up(task_id, executor, is_overdue))
        work.add_done_callback(lambda _: self._running.pop(task_id))
        while not work.done():
            # Temporal gives an activity up when it has been away itself. The database says who owns the task.
            with suppress(asyncio.CancelledError):
                if not (await asyncio.wait([work], timeout=self._beat_s))[0]:
                    activity.heartbeat()
        error = None if work.cancelled() else work.exception()
        if isinstance(error, NotHere):
            log.debug("a task is left for another node", extra={"task_id": task_id, "reason": str(error)})
            raise _try_later(str(error))
        if work.cancelled() or error:
            log.warning("a task will be taken up again", exc_info=error, extra={"task_id": task_id})
            # The error's own words could quote a prompt, and Temporal would keep them.
            raise ApplicationError("The run was cut short. The node's log says why.")

    async def _take_up(self, task_id: str, executor: str, is_overdue: bool) -> None:
        async with self._slots:
            self._capacity.running[executor] += 1
            try:
                await self._runner.work(task_id, executor, is_overdue=is_overdue)
            finally:
                self._capacity.running[executor] -= 1


def _try_later(reason: str) -> ApplicationError:
    return ApplicationError(reason, category=ApplicationErrorCategory.BENIGN)
