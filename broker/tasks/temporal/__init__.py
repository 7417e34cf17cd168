"""Gets the runner called at least once for every queued task, on some node of a cluster.

A task has at most one open workflow, named after it, and a waiting task has none. The database says which tasks are
unfinished, so one whose workflow was never started, or was lost, gets another.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client, TLSConfig
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from broker.config.operations import ClusterConfig
from broker.errors import SetupError
from broker.journal import tasks
from broker.live import Live
from broker.routing.router import Router
from broker.store import Db, Row, Store, StoreUnavailable, marks
from broker.tasks.temporal.pools import Pools, queue_of
from broker.tasks.temporal.workflow import Stretch

log = logging.getLogger(__name__)

AT_ONCE = 64
RPC_TIMEOUT = timedelta(seconds=5)
WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)
# The workflow of a task's last stretch may take a moment to close.
CLOSING_WAITS_S = (0.02, 0.1, 0.5)
REVIEW_S = 2.0
LONGEST_RECHECK_S = 120.0
_UNFINISHED = "SELECT id, executor, epoch FROM tasks WHERE status IN ('queued', 'running')"


class TemporalDispatcher:
    def __init__(
        self,
        store: Store,
        live: Live,
        router: Router,
        work: Callable[[str], Awaitable[None]],
        cluster: ClusterConfig,
        only: Collection[str] | None,
    ) -> None:
        self._store, self._router, self._cluster = store, router, cluster
        self._pools = Pools(store, live, router, work, cluster, only)
        self._arrived: asyncio.Queue[tuple[str, int]] = asyncio.Queue()
        self._checks: dict[tuple[str, int], tuple[float, float]] = {}
        """When to ask about each unfinished task again, and the interval that led there."""
        self._chores: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._client = await _connect(self._cluster)
        self._pools.staff(self._client)
        self._store.subscribe(tasks.QUEUED, lambda task_id: self._arrived.put_nowait((task_id, 0)), own_only=True)
        self._chores = [asyncio.create_task(self._keep_dispatching()), asyncio.create_task(self._keep_reviewing())]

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
                for task_id in await self._start_all(await self._store.read(_unfinished_of, list(tries))):
                    if (tried := tries[task_id]) < len(CLOSING_WAITS_S):
                        again = (task_id, tried + 1)
                        asyncio.get_running_loop().call_later(CLOSING_WAITS_S[tried], self._arrived.put_nowait, again)
            except Exception as error:
                log.warning("tasks will be dispatched later", extra={"error": str(error)})

    async def _keep_reviewing(self) -> None:
        while True:
            try:
                self._pools.staff(self._client)
                await self._review()
            except (RPCError, StoreUnavailable) as error:
                log.warning("unfinished tasks cannot be reviewed", extra={"error": str(error)})
            except Exception:
                log.exception("a review of unfinished tasks failed")
            await asyncio.sleep(REVIEW_S)

    async def _review(self) -> None:
        now = time.monotonic()
        rows = {(row["id"], row["epoch"]): row for row in await self._store.report(lambda db: db.all(_UNFINISHED))}
        self._checks = {key: self._checks.get(key, (now + REVIEW_S, REVIEW_S)) for key in rows}
        due = [key for key, (due_at, _) in self._checks.items() if due_at <= now]
        for start in range(0, len(due), AT_ONCE):
            some = due[start : start + AT_ONCE]
            await self._start_all([rows[key] for key in some])
            for key in some:
                interval = min(2 * self._checks[key][1], LONGEST_RECHECK_S)
                self._checks[key] = (time.monotonic() + interval, interval)

    async def _start_all(self, rows: list[Row]) -> list[str]:
        """Returns the tasks that have a workflow already."""
        started = await asyncio.gather(*map(self._start, rows))
        return [row["id"] for row, is_new in zip(rows, started, strict=True) if not is_new]

    async def _start(self, row: Row) -> bool:
        executor = row["executor"]
        with suppress(WorkflowAlreadyStartedError):
            await self._client.start_workflow(
                Stretch.run,
                args=[row["id"], executor, self._cluster.heartbeat_timeout_s],
                id=f"{self._cluster.name}/{row['id']}",
                task_queue=queue_of(self._cluster, executor if executor in self._router.executors else ""),
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                rpc_timeout=RPC_TIMEOUT,
                request_eager_start=True,
            )
            return True
        return False


def _unfinished_of(db: Db, task_ids: list[str]) -> list[Row]:
    return db.all(f"{_UNFINISHED} AND id IN ({marks(task_ids)})", *task_ids)


async def _connect(cluster: ClusterConfig) -> Client:
    api_key = cluster.api_key.get_secret_value() if cluster.api_key else None
    try:
        tls: TLSConfig | bool = api_key is not None
        if cluster.tls:
            paths = (cluster.tls.ca, cluster.tls.certificate, cluster.tls.key)
            ca, certificate, key = (path.read_bytes() if path else None for path in paths)
            tls = TLSConfig(server_root_ca_cert=ca, client_cert=certificate, client_private_key=key)
        client = await Client.connect(cluster.temporal, namespace=cluster.namespace, api_key=api_key, tls=tls)
        await client.count_workflows("WorkflowId = ''", rpc_timeout=RPC_TIMEOUT)
    except (RuntimeError, RPCError, OSError) as error:
        raise SetupError(f"Temporal at {cluster.temporal} cannot be used ({error}). Check `cluster`.") from None
    return client
