"""Works on a task for one stretch: until it ends, or has to wait."""

import logging

from opentelemetry import context

from broker.executor import Failed, Parked
from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.ledger.queue import HoldQueue
from broker.live import Live
from broker.notifications import notify, seek_approval
from broker.routing.router import Router
from broker.scope import CallScope
from broker.store import Db
from broker.tasks import endings
from broker.tasks.attempt import Attempt, Repair
from broker.tasks.control import RunControl
from broker.tasks.endings import Ending
from broker.tasks.run import Plant
from broker.tasks.stops import CANCELLED, stop_for
from broker.telemetry import metrics, traces

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, plant: Plant, live: Live, router: Router, queue: HoldQueue) -> None:
        self._plant, self._store, self._live, self._router, self._queue = plant, plant.store, live, router, queue
        self._controls: dict[str, RunControl] = {}
        self._store.subscribe(tasks.CANCELLING, self._on_cancel)

    async def work(self, task_id: str) -> None:
        """Safe to call again, from anywhere: the later caller takes over. Raises `StoreUnavailable`."""
        control = self._controls[task_id] = RunControl()
        try:
            if attempt := await self._store.write(self._begin, task_id):
                with metrics.tasks_running.track_inprogress():
                    result = await self._traced(attempt, control)
                await self._store.write(self._conclude, attempt.scope, attempt.task, result)
        except tasks.OwnershipLost:
            log.warning("the task has gone on elsewhere", extra={"task_id": task_id})
        finally:
            if self._controls.get(task_id) is control:
                del self._controls[task_id]

    def _on_cancel(self, task_id: str) -> None:
        if control := self._controls.get(task_id):
            control.pull(CANCELLED)

    def _begin(self, db: Db, task_id: str) -> Attempt | None:
        row = tasks.find(db, task_id)
        if row is None or row["status"] not in ("queued", "running"):
            return None
        task = endings.take_over(db, row)
        scope, request = CallScope.of_task(self._live, task), tasks.submitted(db, task_id)
        obstacle = CANCELLED if row["cancelling"] else self._obstacle(db, scope, task, row["status"] == "running")
        if obstacle:
            self._conclude(db, scope, task, obstacle if isinstance(obstacle, Parked) else Ending(obstacle))
            return None
        executor, state = self._router.executors[task.executor], task.state
        scope.executor_facts = executor.facts
        resumed = state.attempt_seq > 0
        state.changed_outside |= not executor.guarantees.gated
        if not resumed:
            state.attempt_seq = row["last_seq"] + 1
        kind = EventType.ATTEMPT_RESUMED if resumed else EventType.ATTEMPT_STARTED
        tasks.record(db, task, events.new(kind, {"attempt": state.attempt, "executor": task.executor}))
        return Attempt(self._plant, self._queue, self._router, scope, task, executor, request, resumed)

    def _obstacle(self, db: Db, scope: CallScope, task: Task, interrupted: bool) -> Failed | Parked | None:
        """Policy and config may have changed since admission, so they are asked again."""
        if task.executor not in self._router.executors:
            return Failed(f"Executor {task.executor!r} is no longer in the config.")
        candidate = self._router.judge(scope, task, task.executor, needs_workspace=False)
        task.state.model = candidate.model.info.name if candidate.model else ""
        if interrupted and not (candidate.executor.guarantees.resumable or task.state.answer_seq):
            return Failed("The broker stopped while the executor was working, and it cannot resume.", "interrupted")
        if candidate.refusal:
            return stop_for(candidate.refusal) or Failed(candidate.refusal.detail)
        if task.state.needs_approval:
            submitting = scope.decide("submit", f"kind/{task.kind}")
            if submitting.effect == "deny":
                return Failed(submitting.reason, "denied")
            approval = seek_approval(db, scope, submitting, None, {})
            if approval.status == "pending":
                return Parked("approval", {"approval_id": approval.id})
            if approval.status == "denied":
                return Failed(approval.refusal, "denied")
            task.state.needs_approval = False
        return None

    async def _traced(self, attempt: Attempt, control: RunControl) -> Ending | Parked | Repair:
        task, executor = attempt.task, attempt.executor
        parent = traces.from_headers(task.spec.trace)
        with traces.agent_span(executor.name, executor.adapter_name, task.id, parent) as span:
            attempt.scope.trace = traces.inside(span)
            attached = context.attach(attempt.scope.trace)
            try:
                result = await attempt.run(control)
            finally:
                context.detach(attached)
            if isinstance(result, Ending) and result.stop_reason != "done":
                traces.fail(span, result.stop_reason)
            return result

    def _conclude(self, db: Db, scope: CallScope, task: Task, result: Ending | Parked | Repair) -> None:
        if isinstance(result, Parked):
            tasks.park(db, task, result, scope.wait_until_ms())
        elif isinstance(result, Repair):
            task.state.repairs += 1
            said = {"text": result.message, "by": None, "attempt": task.state.attempt}
            tasks.requeue(db, task, events.new(EventType.TASK_MESSAGE, said))
        else:
            self._note_health(db, task.executor, result)
            endings.end(db, scope, task, result)

    def _note_health(self, db: Db, executor: str, ending: Ending) -> None:
        """Work that is wrong still shows that the executor is up."""
        worked = ending.outcome is not None
        tells = worked or (ending.stop_reason == "error" and not ending.is_final)
        if tells and self._router.health.record(executor, worked=worked):
            notify(db, self._live, "executor.recovered" if worked else "executor.unhealthy", {"executor": executor})
