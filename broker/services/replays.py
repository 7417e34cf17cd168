"""Looking at how a task went, step by step, and whether it would go the same way today."""

import asyncio
from dataclasses import replace
from typing import cast

from msgspec import structs

from broker.errors import BrokerError
from broker.executor import Done, ModelError, Run
from broker.identity import Caller
from broker.journal import tasks
from broker.runtime import RuntimeRef
from broker.schemas import Page
from broker.schemas.replay import Difference, Rerun, Step, StepQuery
from broker.scope import CallScope
from broker.services.tasks import Tasks
from broker.store import Db, Store
from broker.tasks import checks, follow_ups, prompt
from broker.tasks.replay.records import Records
from broker.tasks.replay.rerun import CONTEXT_KINDS, Halt, RecordedRun
from broker.tools.gate import Gate
from broker.tools.tool import ToolContext
from broker.util import lanes
from broker.util.jsontext import encode

MAX_PAGE_BYTES = 8 * 2**20


class Replays:
    """Reads a task's steps, and runs them again."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, gate: Gate, tasks: Tasks) -> None:
        self._store, self._runtime_ref, self._gate, self._tasks = store, runtime_ref, gate, tasks
        # Each holds a task's whole journal in memory.
        self._pace = lanes.Pace()

    async def steps(self, caller: Caller, task_id: str, query: StepQuery) -> Page[Step]:
        await self._tasks.readable(caller, task_id)

        def page(db: Db) -> Page[Step]:
            records = Records.load(db, task_id)
            later = [event for event in records.begun if event.seq > query.cursor]
            items, size = list[Step](), 0
            for event in later[: query.limit]:
                items.append(records.step(event))
                if (size := size + len(encode(items[-1].request))) > MAX_PAGE_BYTES:
                    break
            return Page(items=items, next=str(items[-1].seq) if len(later) > len(items) else None)

        async with self._pace.turn():
            return await self._store.report(page)

    async def rerun(self, caller: Caller, task_id: str) -> Rerun:
        """The task's last attempt."""
        async with self._pace.turn():
            return await self._rerun(caller, task_id)

    async def _rerun(self, caller: Caller, task_id: str) -> Rerun:
        row = await self._tasks.readable(caller, task_id)
        executor = self._runtime_ref.current.executors.get(row["executor"])
        if not row["ended_ms"] or executor is None or not executor.guarantees.replayable:
            raise BrokerError(409, "not_replayable", "Only an ended task of the built-in loop can be rerun.")
        task, request = tasks.from_row(row), await self._store.report(tasks.submitted, task_id)
        if playbook := self._runtime_ref.current.playbooks.get(task.kind):
            request["playbook"] = playbook.model_dump(mode="json", exclude_defaults=True)
        if not (task.spec.ancestors or "follows" in request):
            task.state = structs.replace(task.state, data=request.get("data", []))
        scope = CallScope.of_task(self._runtime_ref, task)
        await scope.read_budget(self._store)
        workspace = await self._tasks.workspace(caller, task_id)
        context = replace(ToolContext.without_task(self._store, scope), workspace=workspace)
        instructions = prompt.instructions(context, request, checks.of_request(request))
        info = replace(prompt.outline(task, request, resumed=False), instructions=instructions)
        records = await self._store.report(Records.load, task_id, task.state.attempt_seq, *CONTEXT_KINDS)
        earlier = await self._store.report(follow_ups.earlier, request["follows"]) if "follows" in request else None

        run, difference = await asyncio.to_thread(RecordedRun, self._gate, context, info, records, earlier), None
        try:
            result = await executor.adapter.run(cast(Run, run))
            if run.remaining:
                ended = result.output if isinstance(result, Done) else str(result)
                difference = Difference(seq=run.remaining[0].seq, place="end", recorded="it went on", now=ended)
        except Halt as halt:
            difference = halt.difference
        except ModelError as error:
            difference = Difference(seq=None, place="end", recorded="it went on after this error", now=str(error))
        return Rerun(steps=run.steps, difference=difference)
