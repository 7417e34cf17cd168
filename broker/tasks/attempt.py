"""One stretch of one attempt: lay out the workspace, run the adapter, and check what it says is done."""

import asyncio
import errno
import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from broker.errors import BrokerError
from broker.executor import Done, Failed, Json, ModelError, Parked, ProcessError, Result, Stop, TaskInfo
from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.ledger.queue import HoldQueue
from broker.routing.executors import Executor
from broker.routing.router import Router
from broker.sandbox import baseline
from broker.sandbox.tree import PathError, remove_tree
from broker.sandbox.workspace import Workspace
from broker.scope import Scope
from broker.shapes.checks import CheckResult
from broker.store import Db, StoreUnavailable
from broker.tasks import briefing, flat_cost, follow_ups, lineage, results, workspaces
from broker.tasks.brake import Brake
from broker.tasks.checks import CannotCheck, Inspection
from broker.tasks.endings import Ending
from broker.tasks.run import Plant, TaskRun
from broker.tasks.stops import stop_for
from broker.tasks.storage import WorkspaceLost

log = logging.getLogger(__name__)

# Each check has a timeout of its own.
CHECKS_TIMEOUT_S = 86_400
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(slots=True)
class Repair:
    """Failed checks go back to the agent."""

    checks: list[CheckResult]

    @property
    def message(self) -> str:
        faults = "\n\n".join(check.detail for check in self.checks if not check.passed)
        return f"Your work failed the task's checks. Put it right, then give your final answer again.\n\n{faults}"


@dataclass
class Attempt:
    plant: Plant
    queue: HoldQueue
    router: Router
    scope: Scope
    task: Task
    executor: Executor
    request: Json
    resumed: bool
    workspace: Workspace = field(init=False)

    def __post_init__(self) -> None:
        self.workspace = self.plant.storage.workspace_for(self.task, self.request)
        self._store = self.plant.store
        self._checks = briefing.task_checks(self.request)

    async def run(self, brake: Brake) -> Ending | Parked | Repair:
        """Raises `StoreUnavailable`."""
        if self.plant.storage.bucket is None:
            return await self._run(brake)
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self.plant.storage.holding(self.task, self.workspace))
            except WorkspaceLost as lost:
                return Ending(Failed(lost.detail))
            return await self._run(brake)

    async def _run(self, brake: Brake) -> Ending | Parked | Repair:
        progress = self.task.progress
        if progress.answer_seq:
            result: Result = Done(**await self._store.read(events.data_at, self.task.id, progress.answer_seq))
        else:
            result = await self._work(brake)
            if self.workspace.keep:
                await self.workspace.keep()
            if isinstance(result, Done) and self._checks:
                # If the checks are interrupted, they are taken up again without the agent.
                answer = events.new(EventType.ATTEMPT_ANSWERED, {"output": result.output, "detail": result.detail})
                await self._store.write(tasks.record_answer, self.task, answer)
        if isinstance(result, Parked):
            return result
        if isinstance(result, Failed) and result.never_started and not self.resumed:
            progress.changed_outside = False
        return await self._inspect(result, brake)

    async def _work(self, brake: Brake) -> Result:
        task, name = self.task, self.executor.name
        info = briefing.outline(task, self.request, self.resumed)
        run = TaskRun(self.plant, self.scope, task, self.executor, info, brake, self.workspace)
        timed_out = Failed(f"The task worked for its {task.terms.timeout_s:g} s. Raise limits.timeout_s.", "timeout")
        self.router.capacity.wanted[name] += 1
        try:
            seconds = task.terms.timeout_s - task.count_time() / 1000
            result = await brake.run(partial(self._drive, run, brake), seconds, timed_out)
        except StoreUnavailable:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise StoreUnavailable(error) from error
            result = self._result_of(error)
        finally:
            self.router.capacity.wanted[name] -= 1
            await run.close()
        if run.guard.outage:
            raise run.guard.outage
        return result

    async def _drive(self, run: TaskRun, brake: Brake) -> Result:
        task, executor = self.task, self.executor
        async with AsyncExitStack() as slot:
            if executor.max_running:
                lane = tasks.lane(task.team, task.principal)
                with brake.paused(task.skip_time):
                    await slot.enter_async_context(self.router.capacity.slot(executor, lane))
            # Until something has changed the workspace, the request is its durable copy.
            if not (task.progress.touched_workspace and self.workspace.root.exists()):
                await self._lay_out()
            run.task = await self._briefed(run)
            work = partial(results.of, executor.adapter, run)
            if executor.flat_cost is None:
                return await work()
            return await flat_cost.charged(self._store, self.queue, self.scope, task, executor.flat_cost, work)

    async def _lay_out(self) -> None:
        workspace = self.workspace
        if self.task.progress.attempt > 1:
            for folder in (workspace.root, workspace.home):
                await asyncio.to_thread(remove_tree, folder)
        if not self.executor.guarantees.workspace:
            return
        if workspace.follows:
            live, kept = self.scope.live, self.executor.adapter.session_paths
            await follow_ups.lay_out(self._store, self.plant.storage, live, self.router.executors, workspace, kept)
        else:
            await workspaces.lay_out(self._store, self.scope, workspace)

    async def _briefed(self, run: TaskRun) -> TaskInfo:
        """An executor that keeps no conversation gets all that it has to know in its input."""
        guarantees, parts = self.executor.guarantees, [run.task.input]
        instructions = briefing.instructions(run.bench, self.request, self._checks, self.plant.gate.catalogue.skills)
        if "follows" in self.request and not guarantees.continues_conversations:
            parts.insert(0, await self._store.report(lineage.gist, self.request["follows"]) + "\n\nNow:")
        if "playbook" in self.request and not guarantees.gated:
            parts, instructions = [instructions, *parts], ""
        if self.resumed and not guarantees.continues_conversations:
            parts += await self._store.report(self._told_before)
        return replace(run.task, input="\n\n".join(parts), instructions=instructions)

    def _told_before(self, db: Db) -> list[str]:
        """People's messages that the inbox will not give again, and then the latest failures of the checks."""
        progress, messages = self.task.progress, events.of_types(db, self.task.id, 0, [EventType.TASK_MESSAGE])
        heard = [m for m in messages if "attempt" not in m.data and m.seq <= progress.inbox_seq]
        failures = [m for m in messages if m.data.get("attempt") == progress.attempt]
        return [message.data["text"] for message in heard + failures[-1:]]

    async def _inspect(self, result: Done | Failed, brake: Brake) -> Ending | Parked | Repair:
        ending = Ending(result, planned_steps=self.request.get("playbook", {}).get("next_steps", ()))
        ending.can_go_on = self.executor.guarantees.continues_conversations and self.executor.guarantees.resumable
        if isinstance(result, Done):
            ending.outcome, ending.output = "unverified", result.output
        if not (self.task.progress.touched_workspace or (self._checks and isinstance(result, Done))):
            return ending
        try:
            changes = await asyncio.to_thread(baseline.changes, self.workspace)
            inspection = Inspection(
                *(self._store, self.plant.meter, self.scope, self.executor, self.workspace, changes),
                *(briefing.task_input(self.request), self.request.get("fields", {}), ending.output or ""),
            )
            ending.changed = inspection.changed_paths
            if isinstance(result, Failed):
                return ending
            checking = partial(self._check, inspection, ending)
            verdict = await brake.run(checking, CHECKS_TIMEOUT_S, Failed("The checks did not finish."))
        except StoreUnavailable:
            raise
        except (CannotCheck, PathError, BrokerError) as error:
            stop = stop_for(error) if isinstance(error, BrokerError) else None
            verdict = result if isinstance(result, Failed) else stop or Failed(f"A check could not run. {error}")
        return self._judged(ending, verdict)

    async def _check(self, inspection: Inspection, ending: Ending) -> Result:
        forbidden = await inspection.policy_fault() if self.task.progress.ran_processes else None
        ending.checks = [forbidden] if forbidden else await inspection.run(self._checks)
        ending.parsed = inspection.parsed
        failed = next((check for check in ending.checks if not check.passed), None)
        return Failed(failed.detail, "check_failed") if failed else ending.result

    def _judged(self, ending: Ending, verdict: Result) -> Ending | Parked | Repair:
        if isinstance(verdict, Parked):
            return verdict
        if isinstance(verdict, Done):
            return replace(ending, outcome="verified" if self._checks else "unverified")
        if verdict.stop_reason != "check_failed":
            return replace(ending, result=verdict, outcome=None, is_final=True)
        if self.task.progress.repairs < self.task.terms.repairs and ending.checks[0].kind != "policy":
            return Repair(list(ending.checks))
        return replace(ending, result=verdict, outcome="rejected", parsed=None)

    def _result_of(self, error: Exception) -> Failed | Parked:
        if isinstance(error, Stop):
            return error.result
        if isinstance(error, BrokerError):
            return stop_for(error) or Failed(error.detail)
        if isinstance(error, ModelError | ProcessError | PathError):
            return Failed(str(error))
        name = self.executor.name
        log.error("an adapter failed", exc_info=error, extra={"task_id": self.task.id, "executor": name})
        return Failed(f"Executor {name!r} failed with {type(error).__name__}. The broker's log has the details.")
