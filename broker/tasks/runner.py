"""One run of a task: claim it, take it as far as it can go, and write what follows."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import context

from broker.events import AttemptResumed, AttemptStarted, Checkpoint
from broker.executor import Failed, Json, Parked
from broker.journal import events, tasks, workload
from broker.ledger import audit
from broker.ledger.queue import HoldQueue
from broker.meter import Meter
from broker.notifications import notify, seek_approval
from broker.policy.context import NO_EXECUTOR
from broker.routing.executors import Executor
from broker.routing.router import Candidate, Router
from broker.runtime import RuntimeRef
from broker.scope import CallScope
from broker.store import IN_DOUBT, Db, Row, Store, StoreUnavailable
from broker.tasks import endings, placement, prompt
from broker.tasks.admission import Admission
from broker.tasks.attempt import Attempt
from broker.tasks.channel import Listener, TaskTokens
from broker.tasks.control import CANCELLED, RunControl, result_of_refusal
from broker.tasks.run import TaskRun
from broker.tasks.state import Approved, ChoseModel, Ending, RunBegan
from broker.telemetry import metrics, traces
from broker.tools.gate import Gate
from broker.workspaces.storage import Storage

log = logging.getLogger(__name__)

ABANDON_TIMEOUT_S = 30
CATCH_UP_RETRY_S = 0.5


@dataclass(slots=True)
class Claimed:
    """A task that this node now owns, and that may run."""

    scope: CallScope
    executor: Executor
    request: Json
    resumed: bool


@dataclass
class Runner:
    """Works on the tasks that a dispatcher hands it."""

    store: Store
    runtime_ref: RuntimeRef
    router: Router
    admission: Admission
    meter: Meter
    gate: Gate
    holds: HoldQueue
    storage: Storage
    tokens: TaskTokens
    agent_listener: Listener
    _controls: dict[str, RunControl] = field(default_factory=dict)
    _working: dict[str, tuple[int, asyncio.Task[Any] | None]] = field(default_factory=dict)
    """The epoch and the coroutine of each run, from its claim until it has its result."""
    _chores: set[asyncio.Task[None]] = field(default_factory=set)
    _is_in_doubt: bool = False

    def __post_init__(self) -> None:
        self.store.subscribe(tasks.CANCELLING, self._on_cancel)
        self.store.subscribe(tasks.ABANDONED, self._on_abandoned, own_only=True)
        self.store.subscribe(tasks.TAKEN_OVER, self._on_taken_over)
        self.store.subscribe(IN_DOUBT, self._on_doubt)

    async def work(self, task_id: str, executor: str, *, is_overdue: bool = False) -> bool:
        """Says whether the task ran, which it does only if it is still for this executor.

        It is safe to call again, from anywhere. Raises `StoreUnavailable` and, in a cluster, `NotHere`.
        """
        control = self._controls[task_id] = RunControl()
        nodes, runtime = self.router.nodes, self.runtime_ref.current
        is_placed_here = task_id in nodes.dropped
        nodes.dropped.discard(task_id)
        try:
            if claimed := await self.store.write(self._claim, task_id, executor, is_overdue):
                assert claimed.scope.writer
                is_placed_here = True
                self._working[task_id] = claimed.scope.writer.task.epoch, asyncio.current_task()
                try:
                    with metrics.tasks_running.track_inprogress():
                        result = await self._run(claimed, control)
                finally:
                    self._working.pop(task_id, None)
                if nodes.is_cluster and runtime is not self.runtime_ref.current and _could_go_on(claimed, result):
                    # The reload may have taken away what it needs, and another node may still have that.
                    await self.store.write(self._check_place, task_id, is_overdue)
                await claimed.scope.writer.write_last(lambda db: self._conclude(db, claimed.scope, result))
                if "workspace" in claimed.request or "follows" in claimed.request:
                    self._start_chore(self._compact(task_id))
                return True
        except tasks.OwnershipLost:
            log.warning("the task has gone on elsewhere", extra={"task_id": task_id})
        except BaseException as error:
            if nodes.is_cluster and (is_placed_here or not isinstance(error, placement.NotHere)):
                nodes.drop(task_id)
            raise
        finally:
            if self._controls.get(task_id) is control:
                del self._controls[task_id]
        return False

    def give_up(self, db: Db, seen: Row) -> None:
        """Ends the attempt of a task whose executor no node can run any more, unless the task has moved on."""
        row = tasks.find(db, seen["id"])
        if row and row["epoch"] == seen["epoch"] and not self.can_be_run(row["executor"]):
            with suppress(placement.NotHere):
                self._claim(db, seen["id"], seen["executor"], is_overdue=True, is_orphan=True)

    def can_be_run(self, executor: str) -> bool:
        found = self.runtime_ref.current.executors.get(executor)
        return found is not None and self.router.nodes.problem(found) is None

    def _check_place(self, db: Db, task_id: str, is_overdue: bool) -> None:
        if row := tasks.find(db, task_id):
            placement.check(db, self.router, self.runtime_ref, row, is_overdue=is_overdue)

    def _claim(self, db: Db, task_id: str, executor: str, is_overdue: bool, is_orphan: bool = False) -> Claimed | None:
        row = tasks.find(db, task_id)
        if row is None or row["status"] not in ("queued", "running") or row["executor"] != executor:
            return None
        if self.router.nodes.is_cluster:
            placement.check(db, self.router, self.runtime_ref, row, is_overdue=is_overdue)
            tasks.place(db, row, self.router.nodes.id)
        scope = endings.take_over(db, self.store, self.runtime_ref, row)
        assert scope.writer
        writer, task = scope.writer, scope.writer.task
        cleared = self._clear(db, scope, row, is_orphan)
        if not isinstance(cleared, Candidate):
            self._conclude(db, scope, cleared)
            return None
        writer.masks_secrets = cleared.executor.can_see_secrets
        resumed = task.state.phase != "ready"
        began = RunBegan(row["last_seq"] + 1, cleared.executor.guarantees.gated)
        writer.record(db, began, (AttemptResumed if resumed else AttemptStarted)(task.state.attempt, executor))
        return Claimed(scope, cleared.executor, tasks.submitted(db, task_id), resumed)

    def _clear(self, db: Db, scope: CallScope, row: Row, is_orphan: bool) -> Candidate | Parked | Ending:
        """The executor and model to run on, or what stands in the way. Policy and config may have changed."""
        assert scope.writer
        task = scope.writer.task
        if row["cancelling"]:
            return Ending(CANCELLED)
        if task.state.phase == "damaged":
            return Ending(Failed("What is stored of this task cannot be read. Submit it again."), is_final=True)
        if task.executor not in scope.runtime.executors:
            return Ending(Failed(f"Executor {task.executor!r} is no longer in the config."))
        if is_orphan:
            return Ending(Failed(f"No node can run executor {task.executor!r}. `broker nodes` says why."))
        scope.read_budget_in(db)
        candidate = self.router.judge(scope, task, task.executor, needs_workspace=False)
        scope.writer.note(ChoseModel(candidate.model.info.name if candidate.model else ""))
        was_interrupted = row["status"] == "running" and task.state.phase == "working"
        if was_interrupted and not candidate.executor.guarantees.resumable:
            error = "The broker stopped while the executor was working, and it cannot resume."
            return Ending(Failed(error, "interrupted"))
        if refusal := candidate.refusal:
            audit.record_decisions(db, task.id, *(each for each in candidate.decisions if not each.allowed))
            result = result_of_refusal(refusal) or Failed(refusal.detail)
            return result if isinstance(result, Parked) else Ending(result)
        if task.state.phase == "approval":
            # A submission is judged as it was at admission, before it had an executor.
            submitting = scope.decide("submit", f"kind/{task.kind}", executor=NO_EXECUTOR)
            if submitting.effect == "deny":
                audit.record_decisions(db, task.id, submitting)
                return Ending(Failed(submitting.reason, "denied"))
            approval = seek_approval(db, scope, submitting, None, {})
            if approval.status == "pending":
                return Parked("approval", {"approval_id": approval.id})
            if approval.status == "denied":
                return Ending(Failed(approval.refusal, "denied"))
            scope.writer.note(Approved())
        return candidate

    async def _run(self, claimed: Claimed, control: RunControl) -> Ending | Parked:
        scope, executor, request, task = claimed.scope, claimed.executor, claimed.request, claimed.scope.task
        assert task
        run = TaskRun(
            prompt.outline(task, request, claimed.resumed),
            scope,
            executor,
            control,
            self.storage.workspace_for(task, request),
            meter=self.meter,
            gate=self.gate,
            admission=self.admission,
            tokens=self.tokens,
            agent_listener=self.agent_listener,
        )
        parent = traces.from_headers(task.spec.trace)
        span = traces.start_run(task.id, task.epoch, executor.name, executor.adapter_name, parent)
        scope.trace = traces.inside(span)
        attached = context.attach(scope.trace)
        try:
            result = await Attempt(run, request, self.storage, self.meter, self.holds).run()
        finally:
            context.detach(attached)
            await run.close()
        if isinstance(result, Ending) and result.stop_reason != "done":
            traces.fail(span, result.stop_reason)
        # A run that is cut short never gets here. Whoever takes the task over writes its span, as after a crash.
        span.end()
        return result

    def _conclude(self, db: Db, scope: CallScope, result: Ending | Parked) -> None:
        assert scope.task
        executor = scope.task.executor
        endings.conclude(db, scope, result)
        if isinstance(result, Parked):
            return
        # Work that is wrong still shows that the executor is up.
        worked = result.outcome is not None
        is_telling = worked or (result.stop_reason == "error" and not result.is_final)
        if worked:
            self.router.health.store_success(db, executor)
        elif is_telling and isinstance(result.result, Failed):
            self.router.health.store_failure(db, executor, scope.task.id, result.result.error)
        if is_telling and self.router.health.record(executor, worked=worked):
            notify(
                db, self.runtime_ref, "executor.recovered" if worked else "executor.unhealthy", {"executor": executor}
            )

    def _on_cancel(self, task_id: str) -> None:
        if control := self._controls.get(task_id):
            control.stop(CANCELLED)

    def _on_abandoned(self, task_id: str) -> None:
        self._start_chore(self._tell_executor(task_id))

    def _on_taken_over(self, task_id: str) -> None:
        if task_id in self._working:
            self._on_doubt("")

    def _on_doubt(self, _: str) -> None:
        if self._controls and not self._is_in_doubt:
            self._is_in_doubt = True
            self._start_chore(self._catch_up())

    def _start_chore(self, chore: Coroutine[Any, Any, None]) -> None:
        self._chores.add(started := asyncio.create_task(chore))
        started.add_done_callback(self._chores.discard)

    async def _compact(self, task_id: str) -> None:
        with suppress(StoreUnavailable):
            await self.storage.compact(self.store, task_id)

    async def _catch_up(self) -> None:
        """Stops the runs that were cancelled, or taken over, while this node could not hear of it."""

        def look(db: Db) -> list[Row]:
            self._is_in_doubt = False
            return workload.owners(db, list(self._controls))

        # As a write, it comes after any batch that is in doubt.
        rows: list[Row] = []
        try:
            rows = await self.store.write(look)
        except StoreUnavailable:
            self._is_in_doubt = True
            await asyncio.sleep(CATCH_UP_RETRY_S)
            self._is_in_doubt = False
            self._on_doubt("")
        for row in rows:
            epoch, coroutine = self._working.get(row["id"], (0, None))
            if coroutine and epoch < row["epoch"]:
                coroutine.cancel()
            elif row["cancelling"]:
                self._on_cancel(row["id"])

    async def _tell_executor(self, task_id: str) -> None:
        """Lets the executor of a task that ended while it waited close what it had left open, such as a remote task."""
        try:
            row = await self.store.read(tasks.find, task_id)
            assert row
            since = tasks.from_row(row).state.attempt_seq
            saved = await self.store.read(lambda db: events.latest(db, task_id, since, Checkpoint))
            if saved and (executor := self.runtime_ref.current.executors.get(row["executor"])):
                async with asyncio.timeout(ABANDON_TIMEOUT_S):
                    await executor.adapter.abandon(saved.data)
        except Exception as error:
            log.warning("an executor was not told of a task's end", extra={"task_id": task_id, "error": repr(error)})


def _could_go_on(claimed: Claimed, result: Ending | Parked) -> bool:
    return isinstance(result, Ending) and result.stop_reason == "error" and claimed.executor.guarantees.resumable
