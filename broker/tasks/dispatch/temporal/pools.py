"""This node's Temporal workers: one for each executor that it runs."""

import asyncio
import logging
from collections.abc import Collection
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from broker.config.operations import ClusterConfig
from broker.routing.capacity import Capacity
from broker.runtime import RuntimeRef
from broker.tasks import dispatch
from broker.tasks.dispatch.temporal.workflow import ACTIVITY, TaskWorkflow

log = logging.getLogger(__name__)

HEARTBEATS_PER_TIMEOUT = 4
GOODBYE_S = 3


def queue_of(cluster: ClusterConfig, executor: str) -> str:
    return f"{cluster.name}/{executor}"


class Pools:
    """Takes tasks from Temporal while their executor has a slot on this node."""

    def __init__(
        self, runtime_ref: RuntimeRef, capacity: Capacity, cluster: ClusterConfig, only: Collection[str] | None
    ) -> None:
        self._runtime_ref, self._capacity = runtime_ref, capacity
        self._cluster, self._only = cluster, only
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
            if name not in self._workers and (self._only is None or name in self._only):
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
        earlier = self._running.get(task_id)
        work = self._running[task_id] = asyncio.create_task(self._take_up(task_id, executor, earlier))
        work.add_done_callback(lambda _: self._running.get(task_id) is work and self._running.pop(task_id))
        try:
            while not (await asyncio.wait([work], timeout=self._beat_s))[0]:
                activity.heartbeat()
        finally:
            work.cancel()
        if work.cancelled() or work.exception():
            error = None if work.cancelled() else work.exception()
            log.warning("a task will be taken up again", exc_info=error, extra={"task_id": task_id})
            # The error's own words could quote a prompt, and Temporal would keep them.
            raise ApplicationError("The run was cut short. The node's log says why.")

    async def _take_up(self, task_id: str, executor: str, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            earlier.cancel()
            await asyncio.wait([earlier])
        async with self._slots:
            self._capacity.running[executor] += 1
            try:
                await self._runner.work(task_id, executor)
            finally:
                self._capacity.running[executor] -= 1
