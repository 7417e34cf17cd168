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
from broker.schemas.checks import CheckResult
from broker.scope import CallScope
from broker.store import Db, StoreUnavailable
from broker.tasks import flat_cost, follow_ups, lineage, prompt, results
from broker.tasks.checks import CannotCheck, CheckRunner
from broker.tasks.control import RunControl
from broker.tasks.endings import Ending
from broker.tasks.run import Plant, TaskRun
from broker.tasks.stops import stop_for
from broker.workspaces import baseline, environments
from broker.workspaces.storage import WorkspaceLost
from broker.workspaces.tree import PathError, remove_tree
from broker.workspaces.workspace import Workspace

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
    scope: CallScope
    task: Task
    executor: Executor
    request: Json
    resumed: bool
    workspace: Workspace = field(init=False)

    def __post_init__(self) -> None:
        self.workspace = self.plant.storage.workspace_for(self.task, self.request)
        self._store = self.plant.store
        self._checks = prompt.task_checks(self.request)

    async def run(self, control: RunControl) -> Ending | Parked | Repair:
        """Raises `StoreUnavailable`."""
        if self.plant.storage.bucket is None:
            return await self._run(control)
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self.plant.storage.holding(self.task, self.workspace))
            except WorkspaceLost as lost:
                return Ending(Failed(lost.detail))
            return await self._run(control)

    async def _run(self, control: RunControl) -> Ending | Parked | Repair:
        state = self.task.state
        if state.answer_seq:
            result: Result = Done(**await self._store.read(events.data_at, self.task.id, state.answer_seq))
        else:
            result = await self._work(control)
            if self.workspace.keep:
                await self.workspace.keep()
            if isinstance(result, Done) and self._checks:
                # If the checks are interrupted, they are taken up again without the agent.
                answer = events.new(EventType.ATTEMPT_ANSWERED, {"output": result.output, "detail": result.detail})
                await self._store.write(tasks.record_answer, self.task, answer)
        if isinstance(result, Parked):
            return result
        if isinstance(result, Failed) and result.never_started and not self.resumed:
            state.changed_outside = False
        return await self._inspect(result, control)

    async def _work(self, control: RunControl) -> Result:
        task, name = self.task, self.executor.name
        info = prompt.outline(task, self.request, self.resumed)
        run = TaskRun(self.plant, self.scope, task, self.executor, info, control, self.workspace)
        timed_out = Failed(f"The task worked for its {task.spec.timeout_s:g} s. Raise limits.timeout_s.", "timeout")
        self.router.capacity.wanted[name] += 1
        try:
            seconds = task.spec.timeout_s - task.count_time() / 1000
            result = await control.run(partial(self._drive, run, control), seconds, timed_out)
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

    async def _drive(self, run: TaskRun, control: RunControl) -> Result:
        task, executor = self.task, self.executor
        async with AsyncExitStack() as slot:
            if executor.max_running:
                lane = tasks.lane(task.team, task.principal)
                with control.paused(task.skip_time):
                    await slot.enter_async_context(self.router.capacity.slot(executor, lane))
            # Until something has changed the workspace, the request is its durable copy.
            if not (task.state.touched_workspace and self.workspace.root.exists()):
                await self._lay_out()
            run.task = await self._briefed(run)
            work = partial(results.of, executor.adapter, run)
            if executor.flat_cost is None:
                return await work()
            return await flat_cost.charged(self._store, self.queue, self.scope, task, executor.flat_cost, work)

    async def _lay_out(self) -> None:
        workspace = self.workspace
        if self.task.state.attempt > 1:
            for folder in (workspace.root, workspace.home):
                await asyncio.to_thread(remove_tree, folder)
        if not self.executor.guarantees.workspace:
            return
        if workspace.follows:
            live, kept = self.scope.live, self.executor.adapter.session_paths
            await follow_ups.lay_out(self._store, self.plant.storage, live, self.router.executors, workspace, kept)
        else:
            await environments.lay_out(self._store, self.scope, workspace)

    async def _briefed(self, run: TaskRun) -> TaskInfo:
        """An executor that keeps no conversation gets all that it has to know in its input."""
        guarantees, parts = self.executor.guarantees, [run.task.input]
        instructions = prompt.instructions(run.context, self.request, self._checks, self.plant.gate.catalogue.skills)
        if "follows" in self.request and not guarantees.continues_conversations:
            parts.insert(0, await self._store.report(lineage.gist, self.request["follows"]) + "\n\nNow:")
        if "playbook" in self.request and not guarantees.gated:
            parts, instructions = [instructions, *parts], ""
        if self.resumed and not guarantees.continues_conversations:
            parts += await self._store.report(self._told_before)
        return replace(run.task, input="\n\n".join(parts), instructions=instructions)

    def _told_before(self, db: Db) -> list[str]:
        """People's messages that the inbox will not give again, and then the latest failures of the checks."""
        state, messages = self.task.state, events.of_types(db, self.task.id, 0, [EventType.TASK_MESSAGE])
        heard = [m for m in messages if "attempt" not in m.data and m.seq <= state.inbox_seq]
        failures = [m for m in messages if m.data.get("attempt") == state.attempt]
        return [message.data["text"] for message in heard + failures[-1:]]

    async def _inspect(self, result: Done | Failed, control: RunControl) -> Ending | Parked | Repair:
        ending = Ending(result, planned_steps=self.request.get("playbook", {}).get("next_steps", ()))
        ending.can_go_on = self.executor.guarantees.continues_conversations and self.executor.guarantees.resumable
        if isinstance(result, Done):
            ending.outcome, ending.output = "unverified", result.output
        if not (self.task.state.touched_workspace or (self._checks and isinstance(result, Done))):
            return ending
        try:
            changes = await asyncio.to_thread(baseline.changes, self.workspace)
            checker = CheckRunner(
                *(self._store, self.plant.meter, self.scope, self.executor, self.workspace, changes),
                *(prompt.task_input(self.request), self.request.get("fields", {}), ending.output or ""),
            )
            ending.changed = checker.changed_paths
            if isinstance(result, Failed):
                return ending
            checking = partial(self._check, checker, ending)
            verdict = await control.run(checking, CHECKS_TIMEOUT_S, Failed("The checks did not finish."))
        except StoreUnavailable:
            raise
        except (CannotCheck, PathError, BrokerError) as error:
            stop = stop_for(error) if isinstance(error, BrokerError) else None
            verdict = result if isinstance(result, Failed) else stop or Failed(f"A check could not run. {error}")
        return self._judged(ending, verdict)

    async def _check(self, checker: CheckRunner, ending: Ending) -> Result:
        forbidden = await checker.policy_fault() if self.task.state.ran_processes else None
        ending.checks = [forbidden] if forbidden else await checker.run(self._checks)
        ending.parsed = checker.parsed
        failed = next((check for check in ending.checks if not check.passed), None)
        return Failed(failed.detail, "check_failed") if failed else ending.result

    def _judged(self, ending: Ending, verdict: Result) -> Ending | Parked | Repair:
        if isinstance(verdict, Parked):
            return verdict
        if isinstance(verdict, Done):
            return replace(ending, outcome="verified" if self._checks else "unverified")
        if verdict.stop_reason != "check_failed":
            return replace(ending, result=verdict, outcome=None, is_final=True)
        if self.task.state.repairs < self.task.spec.repairs and ending.checks[0].kind != "policy":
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
