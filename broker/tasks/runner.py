"""Works on a task for one stretch: until it ends, or has to wait."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from opentelemetry import context

from broker.errors import BrokerError
from broker.executor import Failed, Json, ModelError, Parked, ProcessError, Result, Stop, TaskInfo
from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.ledger.queue import HoldQueue
from broker.live import Live
from broker.notifications import seek_approval
from broker.routing.executors import Executor
from broker.routing.router import Router
from broker.sandbox.workspace import Workspace
from broker.scope import Scope
from broker.store import Db, StoreUnavailable
from broker.tasks import endings, flat_cost, workspaces
from broker.tasks.brake import Brake
from broker.tasks.run import Plant, TaskRun
from broker.tasks.stops import CANCELLED, stop_for
from broker.telemetry import metrics, traces

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Stretch:
    scope: Scope
    task: Task
    executor: Executor
    request: Json
    resumed: bool


class Runner:
    def __init__(self, plant: Plant, live: Live, router: Router, queue: HoldQueue) -> None:
        self._plant, self._store, self._live, self._router, self._queue = plant, plant.store, live, router, queue
        self._brakes: dict[str, Brake] = {}
        self._store.subscribe(tasks.CANCELLING, self._on_cancel)

    async def work(self, task_id: str) -> None:
        """Safe to call again, from anywhere: the later caller takes over. Raises `StoreUnavailable`."""
        brake = self._brakes[task_id] = Brake()
        try:
            if stretch := await self._store.write(self._begin, task_id):
                with metrics.tasks_running.track_inprogress():
                    result = await self._traced(stretch, brake)
                await self._store.write(self._conclude, stretch.scope, stretch.task, result)
        except tasks.Deposed:
            log.warning("the task has gone on elsewhere", extra={"task_id": task_id})
        finally:
            if self._brakes.get(task_id) is brake:
                del self._brakes[task_id]

    def _on_cancel(self, task_id: str) -> None:
        if brake := self._brakes.get(task_id):
            brake.pull(CANCELLED)

    def _begin(self, db: Db, task_id: str) -> Stretch | None:
        row = tasks.find(db, task_id)
        if row is None or row["status"] not in ("queued", "running"):
            return None
        task = endings.take_over(db, row)
        scope, request = Scope.of_task(self._live, task), tasks.submitted(db, task_id)
        obstacle = CANCELLED if row["cancelling"] else self._obstacle(db, scope, task, row["status"] == "running")
        if obstacle:
            self._conclude(db, scope, task, obstacle)
            return None
        executor, progress = self._router.executors[task.executor], task.progress
        scope.executor_facts = executor.facts
        resumed = progress.attempt_seq > 0
        progress.changed_outside |= not executor.guarantees.gated
        if not resumed:
            progress.attempt_seq = row["last_seq"] + 1
        kind = EventType.ATTEMPT_RESUMED if resumed else EventType.ATTEMPT_STARTED
        tasks.record(db, task, events.new(kind, {"attempt": progress.attempt, "executor": task.executor}))
        return Stretch(scope, task, executor, request, resumed)

    def _obstacle(self, db: Db, scope: Scope, task: Task, interrupted: bool) -> Failed | Parked | None:
        """Policy and config may have changed since admission, so they are asked again."""
        if task.executor not in self._router.executors:
            return Failed(f"Executor {task.executor!r} is no longer in the config.")
        candidate = self._router.judge(scope, task.executor, needs_workspace=False)
        if interrupted and not candidate.executor.guarantees.resumable:
            return Failed("The broker stopped while the executor was working, and it cannot resume.", "interrupted")
        if candidate.refusal:
            return stop_for(candidate.refusal) or Failed(candidate.refusal.detail)
        if task.progress.needs_approval:
            submitting = scope.decide("submit", f"kind/{task.kind}")
            if submitting.effect == "deny":
                return Failed(submitting.reason, "denied")
            approval = seek_approval(db, scope, submitting, None, {})
            if approval.status == "pending":
                return Parked("approval", {"approval_id": approval.id})
            if approval.status == "denied":
                return Failed(approval.refusal, "denied")
            task.progress.needs_approval = False
        return None

    async def _traced(self, stretch: Stretch, brake: Brake) -> Result:
        task, executor = stretch.task, stretch.executor
        with traces.agent_span(
            executor.name, executor.adapter_name, task.id, traces.from_headers(task.terms.trace)
        ) as span:
            stretch.scope.trace = traces.inside(span)
            attached = context.attach(stretch.scope.trace)
            try:
                result = await self._attempt(stretch, brake)
            finally:
                context.detach(attached)
            if isinstance(result, Failed):
                traces.fail(span, result.stop_reason)
            return result

    async def _attempt(self, stretch: Stretch, brake: Brake) -> Result:
        task, executor = stretch.task, stretch.executor
        info = TaskInfo(
            task.id, stretch.request["input"], task.kind, "", task.terms.labels, task.progress.attempt, stretch.resumed
        )
        workspace = Workspace(self._live.config.data_dir, task.id, stretch.request)
        run = TaskRun(self._plant, stretch.scope, task, executor, info, brake, workspace)
        work = partial(executor.adapter.run, run)
        if executor.flat_cost is not None and not task.progress.charged:
            work = partial(flat_cost.charged, self._store, self._queue, stretch.scope, task, executor.flat_cost, work)
        # Until something has changed the workspace, the request is its durable copy.
        if executor.guarantees.workspace and not task.progress.touched_workspace:
            work = partial(self._in_workspace, stretch.scope, workspace, work)
        timed_out = Failed(f"The task worked for its {task.terms.timeout_s:g} s. Raise limits.timeout_s.", "timeout")
        try:
            result = await brake.run(work, task.terms.timeout_s - task.count_time() / 1000, timed_out)
        except StoreUnavailable:
            raise
        except Exception as error:
            result = _result_of(error, task)
        finally:
            await run.close()
        if run.outage:
            raise run.outage
        return result

    async def _in_workspace(self, scope: Scope, workspace: Workspace, work: Callable[[], Awaitable[Result]]) -> Result:
        await workspaces.lay_out(self._store, scope, workspace)
        return await work()

    def _conclude(self, db: Db, scope: Scope, task: Task, result: Result) -> None:
        if isinstance(result, Parked):
            tasks.park(db, task, result, scope.wait_until_ms())
        else:
            endings.end(db, scope, task, result)


def _result_of(error: Exception, task: Task) -> Failed | Parked:
    if isinstance(error, Stop):
        return error.result
    if isinstance(error, BrokerError):
        return stop_for(error) or Failed(error.detail)
    if isinstance(error, ModelError | ProcessError):
        return Failed(str(error))
    log.error("an adapter failed", exc_info=error, extra={"task_id": task.id, "executor": task.executor})
    return Failed(f"Executor {task.executor!r} failed with {type(error).__name__}. The broker's log has the details.")
