"""Gets the runner called at least once for every queued task, on some node of a cluster.

A task has at most one open workflow, named after it, and a waiting task has none. The database says which tasks are
unfinished, so one whose workflow was never started, or was lost, gets another.
"""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, TLSConfig
from temporalio.common import Priority
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.runtime import LogForwardingConfig, LoggingConfig, TelemetryConfig, TelemetryFilter
from temporalio.runtime import Runtime as SdkRuntime
from temporalio.service import RPCError, RPCStatusCode

from broker.config.operations import ClusterConfig
from broker.errors import SetupError
from broker.journal import tasks, workload
from broker.routing.router import Router
from broker.runtime import Runtime, RuntimeRef
from broker.store import Row, Store, StoreUnavailable
from broker.tasks.dispatch import Worker
from broker.tasks.dispatch.temporal.pools import Pools, queue_of
from broker.tasks.dispatch.temporal.workflow import TaskWorkflow

log = logging.getLogger(__name__)

AT_ONCE = 64
RPC_TIMEOUT = timedelta(seconds=5)
WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)
# The workflow of a task's last run may take a moment to close.
CLOSING_WAITS_S = (0.02, 0.1, 0.5)
REVIEW_S = 2.0
REST_PER_TASK_S = 0.0001
LONGEST_RECHECK_S = 120.0
# A worker asks for work at least once a minute.
POLLER_SILENCE_S = 90


class TemporalDispatcher:
    """Starts a workflow for each queued task, and runs this node's share of them."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, router: Router, cluster: ClusterConfig) -> None:
        self._store, self._cluster = store, cluster
        self._pools = Pools(runtime_ref, router, cluster)
        self._arrived: asyncio.Queue[tuple[str, int]] = asyncio.Queue()
        self._checks: dict[tuple[str, int], tuple[float, float]] = {}
        """When to ask about each unfinished task again, and the interval that led there."""
        self._chores: list[asyncio.Task[None]] = []

    async def start(self, worker: Worker) -> None:
        self._worker = worker
        self._client = await connect(self._cluster)
        self._pools.staff(self._client, self._worker)
        self._store.subscribe(tasks.QUEUED, lambda task_id: self._arrived.put_nowait((task_id, 0)), own_only=True)
        self._chores = [asyncio.create_task(self._keep_dispatching()), asyncio.create_task(self._keep_reviewing())]

    def expect(self, task_id: str, executor: str) -> None:
        """Any node may get the task, so nothing can be started ahead."""

    def configure(self, runtime: Runtime) -> None:
        self._pools.staff(self._client, self._worker)

    async def drain(self) -> None:
        await self._pools.drain()

    async def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await self._pools.stop()

    async def _keep_dispatching(self) -> None:
        while True:
            tries = dict([await self._arrived.get()])
            tries |= (self._arrived.get_nowait() for _ in range(min(self._arrived.qsize(), AT_ONCE - 1)))
            try:
                for task_id in await self._start_all(await self._store.read(workload.runnable, list(tries))):
                    if (tried := tries[task_id]) < len(CLOSING_WAITS_S):
                        again = (task_id, tried + 1)
                        asyncio.get_running_loop().call_later(CLOSING_WAITS_S[tried], self._arrived.put_nowait, again)
            except Exception as error:
                log.warning("tasks will be dispatched later", extra={"error": str(error)})

    async def _keep_reviewing(self) -> None:
        while True:
            try:
                self._pools.staff(self._client, self._worker)
                await self._review()
            except (RPCError, StoreUnavailable) as error:
                log.warning("unfinished tasks cannot be reviewed", extra={"error": str(error)})
            except Exception:
                log.exception("a review of unfinished tasks failed")
            await asyncio.sleep(REVIEW_S + len(self._checks) * REST_PER_TASK_S)

    async def _review(self) -> None:
        now = time.monotonic()
        rows = {(row["id"], row["epoch"]): row for row in await self._store.report(workload.runnable)}
        self._checks = {key: self._checks.get(key, (now + REVIEW_S, REVIEW_S)) for key in rows}
        if rows and await self._has_forgotten(rows):
            log.warning("Temporal has lost workflows, so all unfinished tasks are dispatched again")
            self._checks = dict.fromkeys(rows, (now, REVIEW_S))
        due = [key for key, (due_at, _) in self._checks.items() if due_at <= now]
        for start in range(0, len(due), AT_ONCE):
            some = due[start : start + AT_ONCE]
            await self._start_all([rows[key] for key in some])
            # A newer config may be on its way to this node, so only tasks that have waited long are in question.
            await self._end_orphans([rows[key] for key in some if self._checks[key][1] >= LONGEST_RECHECK_S])
            for key in some:
                interval = min(2 * self._checks[key][1], LONGEST_RECHECK_S)
                self._checks[key] = (time.monotonic() + interval, interval)

    async def _has_forgotten(self, rows: dict[tuple[str, int], Row]) -> bool:
        """Tasks are asked about ever more rarely. So that a loss shows at once, the one known longest is a sample."""
        key = max(rows, key=lambda key: self._checks[key][1])
        if self._checks[key][1] <= REVIEW_S or not await self._start(rows[key]):
            return False
        # Its workflow may just have closed, with the run.
        return any((row["id"], row["epoch"]) == key for row in await self._store.read(workload.runnable, [key[0]]))

    async def _end_orphans(self, rows: list[Row]) -> None:
        """Ends the attempts whose executor has left the config or is unavailable, and that no node would take up."""
        unknown = {row["executor"] for row in rows if not self._worker.can_be_run(row["executor"])}
        gone = {executor for executor in unknown if not await self._is_served(executor)}
        await asyncio.gather(*(self._give_up(row) for row in rows if row["executor"] in gone))

    async def _is_served(self, executor: str) -> bool:
        request = DescribeTaskQueueRequest(
            namespace=self._cluster.namespace,
            task_queue=TaskQueue(name=queue_of(self._cluster, executor)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        queue = await self._client.workflow_service.describe_task_queue(request, timeout=RPC_TIMEOUT)
        return any(time.time() - poller.last_access_time.ToSeconds() < POLLER_SILENCE_S for poller in queue.pollers)

    async def _give_up(self, row: Row) -> None:
        """The workflow goes first, to make way for that of the next executor on the route."""
        try:
            await self._client.get_workflow_handle(self._workflow_id(row)).terminate(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        await self._store.write(self._worker.give_up, row)

    def _workflow_id(self, row: Row) -> str:
        return f"{self._cluster.name}/{row['id']}"

    async def _start_all(self, rows: list[Row]) -> list[str]:
        """Returns the tasks that have a workflow already."""
        started = await asyncio.gather(*map(self._start, rows))
        return [row["id"] for row, is_new in zip(rows, started, strict=True) if not is_new]

    async def _start(self, row: Row) -> bool:
        executor = row["executor"]
        with suppress(WorkflowAlreadyStartedError):
            await self._client.start_workflow(
                TaskWorkflow.run,
                args=[row["id"], executor, self._cluster.heartbeat_timeout_s],
                id=self._workflow_id(row),
                task_queue=queue_of(self._cluster, executor),
                priority=Priority(fairness_key=_lane(row)),
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                rpc_timeout=RPC_TIMEOUT,
                request_eager_start=True,
            )
            return True
        return False


def _lane(row: Row) -> str:
    """Teams take turns. A hash keeps names out of Temporal, and fits its limit of 64 bytes."""
    return hashlib.blake2b(row["lane"].encode(), digest_size=8).hexdigest()


@cache
def _sdk_runtime() -> SdkRuntime:
    """The SDK's native half would write coloured lines of its own into the JSON log."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio"))
    return SdkRuntime(telemetry=TelemetryConfig(logging=LoggingConfig(TelemetryFilter("WARN", "ERROR"), forwarding)))


async def connect(cluster: ClusterConfig) -> Client:
    api_key = cluster.api_key.get_secret_value() if cluster.api_key else None
    try:
        tls: TLSConfig | bool = api_key is not None
        if cluster.tls:
            paths = (cluster.tls.ca, cluster.tls.certificate, cluster.tls.key)
            ca, certificate, key = (path.read_bytes() if path else None for path in paths)
            tls = TLSConfig(ca, cluster.tls.server_name, client_cert=certificate, client_private_key=key)
        client = await Client.connect(
            cluster.temporal, namespace=cluster.namespace, api_key=api_key, tls=tls, runtime=_sdk_runtime()
        )
        await client.count_workflows("WorkflowId = ''", rpc_timeout=RPC_TIMEOUT)
    except (RuntimeError, ValueError, RPCError, OSError) as error:
        raise SetupError(f"Temporal at {cluster.temporal} cannot be used ({error}). Check `cluster`.") from None
    return client
