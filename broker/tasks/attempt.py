"""One run of one attempt: lay out the workspace, run the adapter, and check what it says is done."""

import asyncio
import errno
import logging
from contextlib import AsyncExitStack
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import get_args

from broker.errors import BrokerError
from broker.events import AttemptAnswered, Delivered, TaskMessage, WorkChecked
from broker.executor import (
    Done,
    Failed,
    Json,
    ModelError,
    Parked,
    ProcessError,
    Result,
    Stop,
    StopReason,
    TaskInfo,
    WaitingFor,
)
from broker.journal import events, tasks
from broker.ledger.queue import HoldQueue
from broker.meter import Meter
from broker.schemas.checks import Check, CheckResult
from broker.store import Db, StoreUnavailable
from broker.tasks import answers, checks, flat_cost, follow_ups, prompt
from broker.tasks.checks import CannotCheck, CheckRunner
from broker.tasks.control import result_of_refusal
from broker.tasks.delivery import Delivery
from broker.tasks.run import TaskRun
from broker.tasks.state import Ending, NeverStarted
from broker.util import lanes
from broker.util.jsontext import encode
from broker.util.redaction import redact
from broker.workspaces import baseline, building, stated
from broker.workspaces.storage import Storage, WorkspaceLost
from broker.workspaces.tree import PathError, remove_tree

log = logging.getLogger(__name__)

# Each check has a timeout of its own.
CHECKS_TIMEOUT_S = 86_400
DELIVERY_TIMEOUT_S = 1800
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Attempt:
    """Takes a claimed task as far as it can go: to a wait, or to a result that has been checked."""

    def __init__(self, run: TaskRun, request: Json, storage: Storage, meter: Meter, holds: HoldQueue) -> None:
        self._run, self._request, self._storage, self._meter, self._holds = run, request, storage, meter, holds
        self._scope, self._executor, self._control = run.scope, run.executor, run.control
        self._writer, self._workspace, self._store = run.context.writer, run.context.workspace, run.context.store
        self._task = self._writer.task
        self._checks = checks.of_request(request)
        environment = self._scope.runtime.config.environments.get(self._workspace.source.get("environment", ""))
        self._has_stated_checks = environment and environment.from_repository and self._task.spec.mode == "agent"

    async def run(self) -> Ending | Parked:
        """Raises `StoreUnavailable`."""
        lanes.enter(tasks.lane(self._task))
        async with AsyncExitStack() as stack:
            if self._storage.bucket:
                try:
                    await stack.enter_async_context(self._storage.holding(self._writer, self._workspace))
                except WorkspaceLost as lost:
                    return Ending(Failed(lost.detail))
            if self._has_stated_checks and self._task.state.phase in ("checking", "delivering"):
                await self._add_stated_checks()
            if self._task.state.phase == "delivering":
                return await self._deliver()
            result = await (self._recorded_answer() if self._task.state.phase == "checking" else self._work())
            return result if isinstance(result, Parked) else await self._check(result)

    async def _add_stated_checks(self) -> stated.Stated | None:
        if own := await self._store.report(stated.of_thread, self._task.id):
            self._checks += [Check(**check.model_dump()) for check in own.checks]
        return own

    async def _recorded_answer(self) -> Done:
        answered = await self._store.read(lambda db: events.latest(db, self._task.id, 0, AttemptAnswered))
        assert answered
        return Done(answered.output, answered.detail)

    async def _deliver(self) -> Ending | Parked:
        work = await self._store.report(lambda db: events.latest(db, self._task.id, 0, WorkChecked))
        assert work
        delivery = Delivery(self._scope, self._storage, self._workspace, self._request, work, self._checks)
        try:
            result = await self._control.run(delivery.run, DELIVERY_TIMEOUT_S, Failed("The push did not finish."))
        except StoreUnavailable:
            raise
        except Exception as error:
            result = self._result_of(error)
        if isinstance(result, Parked):
            return result
        results = [CheckResult(**check) for check in work.checks]
        ending = Ending(result, None, results, work.output, work.parsed_output, work.changed_files, is_final=True)
        if isinstance(result, Done):
            ending.outcome = "verified" if results else "unverified"
            ending.planned_steps = self._request.get("playbook", {}).get("next_steps", ())
            delivered = await self._store.report(lambda db: events.latest(db, self._task.id, 0, Delivered))
            if results and delivered and delivered.commit != delivered.checked:
                step = f"Check commit {delivered.commit}: the checks passed before it went on top of someone else's."
                ending.outcome, ending.planned_steps = "unverified", [step, *ending.planned_steps]
        return ending

    async def _work(self) -> Result:
        result = await self._run_within_limits()
        # Before the checks, so that what they pass is what the caller gets.
        if isinstance(result, Done) and self._executor.can_see_secrets:
            result = replace(result, output=redact(result.output))
        state, workspace = self._task.state, self._workspace
        if workspace.keep:
            await workspace.keep()
        # The file tools sync their own writes, but not the copy of a repository that they write into.
        elif state.ran_processes or (state.touched_workspace and (workspace.source or workspace.follows)):
            await self._storage.force_to_disk()
        if isinstance(result, Failed) and result.never_started and not self._run.task.resumed:
            self._writer.note(NeverStarted())
        if isinstance(result, Done) and self._checks:
            # If the checks are interrupted, they are taken up again without the agent.
            await self._writer.write(AttemptAnswered(result.output, result.detail))
        return result

    async def _run_within_limits(self) -> Result:
        timeout_s = self._task.spec.timeout_s
        timed_out = Failed(f"The task worked for its {timeout_s:g} s. Raise limits.timeout_s.", "timeout")
        try:
            result = await self._control.run(self._drive, timeout_s - self._writer.active_ms() / 1000, timed_out)
        except StoreUnavailable:
            raise
        except Exception as error:
            result = self._result_of(error)
        finally:
            await self._run.close()
        if self._control.outage:
            raise self._control.outage
        return result

    async def _drive(self) -> Result:
        # Some executors make no call that the meter or the gate would see.
        with self._control.guarding():
            self._scope.check_pause()
        for patterns in filter(None, (self._workspace.hidden, self._workspace.read_only)):
            await asyncio.to_thread(patterns.compiled)
        # Until something has changed the workspace, the request is its durable copy.
        if not (self._task.state.touched_workspace and self._workspace.root.exists()):
            await self._lay_out()
        if self._has_stated_checks and (own := await self._add_stated_checks()) and self._workspace.follows:
            # Another person may have asked for this one.
            await stated.require_allowed(self._store, self._scope, own.model_copy(update={"setup": None}))
        self._run.task = await self._prompted()
        if self._executor.flat_cost is None:
            return await self._run_adapter()
        return await flat_cost.charged(self._holds, self._scope, self._executor, self._run_adapter)

    async def _run_adapter(self) -> Result:
        """An adapter is anybody's code, so what it returns is looked over before the journal relies on it."""
        result: object = await self._executor.adapter.run(self._run)
        while self._control.held:
            await self._control.held.wait()
        if not isinstance(result, Done | Failed | Parked):
            return Failed(f"The adapter returned a {type(result).__name__}. It must return Done, Failed or Parked.")
        if fault := _fault_in(result):
            return Failed(f"The adapter returned {type(result).__name__} with {fault}.")
        return result

    async def _lay_out(self) -> None:
        workspace = self._workspace
        if self._task.state.attempt > 1:
            for folder in (workspace.root, workspace.home):
                await asyncio.to_thread(remove_tree, folder)
        if not self._executor.guarantees.workspace:
            return
        if workspace.follows:
            session = self._executor.adapter.session_paths
            await follow_ups.lay_out(self._store, self._storage, self._scope, workspace, session)
        else:
            await building.lay_out(self._store, self._scope, workspace)

    async def _prompted(self) -> TaskInfo:
        """An executor that keeps no conversation gets all that it has to know in its input."""
        guarantees, info, request = self._executor.guarantees, self._run.task, self._request
        parts, instructions = [info.input], prompt.instructions(self._run.context, request, self._checks)
        if "follows" in request and not guarantees.continues_conversations:
            parts.insert(0, await self._store.report(follow_ups.gist, request["follows"]) + "\n\nNow:")
        if "playbook" in request and not guarantees.gated:
            parts, instructions = [instructions, *parts], ""
        if info.resumed and not guarantees.continues_conversations:
            parts += await self._store.report(self._told_before)
        return replace(info, input="\n\n".join(parts), instructions=instructions)

    def _told_before(self, db: Db) -> list[str]:
        """People's messages that the inbox will not give again, and then the latest failures of the checks."""
        state, messages = self._task.state, events.of_kinds(db, self._task.id, 0, TaskMessage)
        heard = [message for message in messages if message.attempt is None and message.seq <= state.inbox_seq]
        failures = [message for message in messages if message.attempt == state.attempt]
        return [message.text for message in heard + failures[-1:]]

    async def _check(self, result: Done | Failed) -> Ending | Parked:
        guarantees, state = self._executor.guarantees, self._task.state
        ending = Ending(result, planned_steps=self._request.get("playbook", {}).get("next_steps", ()))
        ending.can_go_on = guarantees.continues_conversations and guarantees.resumable
        if isinstance(result, Done):
            ending.outcome, ending.output = "unverified", result.output
        if state.kept_answers:
            await self._store.read(answers.add_kept, self._task, ending, self._checks)
        if not (state.touched_workspace or (self._checks and isinstance(result, Done))):
            return ending
        try:
            changes = await asyncio.to_thread(baseline.changes, self._workspace)
            checker = CheckRunner(
                store=self._store,
                meter=self._meter,
                scope=self._scope,
                executor=self._executor,
                workspace=self._workspace,
                changes=changes,
                input=prompt.task_input(self._request),
                fields=checks.fields_of(self._request),
                output=ending.output or "",
            )
            ending.changed = checker.changed_paths
            if isinstance(result, Failed):
                return ending
            checking = partial(self._run_checks, checker, ending)
            verdict = await self._control.run(checking, CHECKS_TIMEOUT_S, Failed("The checks did not finish."))
        except StoreUnavailable:
            raise
        except (CannotCheck, PathError, BrokerError) as error:
            stop = result_of_refusal(error) if isinstance(error, BrokerError) else None
            verdict = result if isinstance(result, Failed) else stop or Failed(f"A check could not run. {error}")
        if isinstance(verdict, Parked):
            return verdict
        if isinstance(verdict, Done):
            return replace(ending, outcome="verified" if self._checks else "unverified")
        if verdict.stop_reason == "check_failed":
            return replace(ending, result=verdict, outcome="rejected", parsed=None)
        return replace(ending, result=verdict, outcome=None, is_final=True)

    async def _run_checks(self, checker: CheckRunner, ending: Ending) -> Result:
        forbidden = await checker.policy_fault() if self._task.state.ran_processes else None
        forbidden = forbidden or await checker.secret_fault()
        if forbidden and self._task.state.phase != "checking":
            # On record as checked, so that a repair replaces this answer and is not added to it.
            await self._writer.write(AttemptAnswered(ending.output or "", ending.result.detail))
        ending.checks = [forbidden] if forbidden else await checker.run(self._checks)
        ending.parsed = checker.parsed
        failed = next((check for check in ending.checks if not check.passed), None)
        return Failed(failed.detail, "check_failed", ending.result.detail) if failed else ending.result

    def _result_of(self, error: Exception) -> Failed | Parked:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise StoreUnavailable(error) from error
        if isinstance(error, Stop):
            return error.result
        if isinstance(error, BrokerError):
            return result_of_refusal(error) or Failed(error.detail)
        if isinstance(error, ModelError | ProcessError | PathError):
            return Failed(str(error))
        name = self._executor.name
        log.error("an adapter failed", exc_info=error, extra={"task_id": self._task.id, "executor": name})
        return Failed(f"Executor {name!r} failed with {type(error).__name__}. The broker's log has the details.")


def _fault_in(result: Result) -> str | None:
    """Raises `BrokerError` for a result that JSON cannot hold."""
    if not isinstance(result.detail, dict):
        return "a detail that is not a dict"
    if isinstance(result, Parked):
        encode(result.detail)
        return None if result.waiting_for in get_args(WaitingFor) else f"the unknown wait {result.waiting_for!r}"
    text = result.output if isinstance(result, Done) else result.error
    if not isinstance(text, str):
        return f"a {type(text).__name__} in place of a text"
    if isinstance(result, Failed) and (result.stop_reason == "done" or result.stop_reason not in get_args(StopReason)):
        return f"the stop reason {result.stop_reason!r}"
    encode((text, result.detail))
    return None if isinstance(result.reported_cost_usd, Decimal | None) else "a reported cost that is not a Decimal"
