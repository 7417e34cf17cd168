"""The one way to an action: validate, ask policy, wait for approval, record the intent, run."""

import re
from contextlib import ExitStack
from dataclasses import dataclass

from broker.errors import suggest
from broker.executor import Json, ToolResult, ToolSpec
from broker.journal import events, tasks
from broker.journal.events import EventType, NewEvent
from broker.ledger import audit
from broker.ledger.queue import HoldQueue
from broker.notifications import seek_approval
from broker.policy import SEVERITY, Decision
from broker.sandbox.tree import PathError
from broker.store import Db, Store
from broker.telemetry import traces
from broker.tools import charges, execution
from broker.tools.catalogue import Catalogue, is_listed
from broker.tools.tool import Bench, Tool, ToolError

_TOOL_NAME = re.compile(r"[\w.:/-]{1,200}")
UNKNOWN_OUTCOME = (
    "The broker restarted while this call ran, so its outcome is unknown. Check what it did before you repeat it."
)


class ApprovalNeeded(Exception):
    def __init__(self, approval_id: str) -> None:
        self.approval_id = approval_id


@dataclass(slots=True)
class Passage:
    """One call on its way through the gate."""

    bench: Bench
    call_id: str
    name: str
    tool: Tool | None
    args: Json
    decisions: list[Decision]
    refusal: str | None = None
    is_repeat: bool = False
    """Its intent is on record already, so any approval that it needed has been given."""

    @property
    def price(self) -> int:
        prices = self.bench.scope.live.config.tool_prices
        return charges.price_of(prices, self.name) if prices and not self.refusal else 0

    @property
    def deciding(self) -> Decision | None:
        return max(self.decisions, key=lambda decision: SEVERITY.index(decision.effect), default=None)

    @property
    def is_free_to_run(self) -> bool:
        return not self.refusal and not self.price and all(decision.allowed for decision in self.decisions)

    @property
    def only_reads(self) -> bool:
        return self.tool is not None and self.tool.spec.effect == "reads"


class Gate:
    def __init__(self, store: Store, queue: HoldQueue, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self._store = store
        self._queue = queue

    async def call(self, bench: Bench, call_id: str, name: str, args: Json, *, interrupted: bool = False) -> ToolResult:
        """Runs one of the broker's tools. `interrupted` says that a crash came between its intent and its result."""
        with traces.tool_span(name[:200], call_id, bench.scope.trace) as span:
            passage = await self._examine(bench, call_id, name, args, is_native=False)
            tool, passage.is_repeat = passage.tool, interrupted
            if interrupted and not (passage.only_reads or (tool and tool.idempotent)):
                result = ToolResult(UNKNOWN_OUTCOME, is_error=True)
                await self.report(bench, call_id, result)
            elif tool and passage.only_reads and passage.is_free_to_run:
                # Nothing rests on the record of a read: after a crash it is simply made again.
                result = await execution.run(tool, bench, passage.args, self.catalogue.hooks)
                recording = self._store.write_behind(_record, passage, _finished(bench, call_id, result))
                if bench.scope.task:
                    bench.scope.task.rest_on(recording)
            elif refusal := await self._admit(passage):
                result = ToolResult(refusal, is_error=True)
            else:
                assert tool
                result = await execution.run(tool, bench, passage.args, self.catalogue.hooks)
                await self.report(bench, call_id, result)
            if result.is_error:
                traces.fail(span, "refused" if passage.refusal else "tool_error")
            traces.capture(span, "gen_ai.tool.call.arguments", args)
            traces.capture(span, "gen_ai.tool.call.result", result.text)
            return result

    async def authorize(self, bench: Bench, call_id: str, name: str, args: Json, *, again: bool = False) -> str | None:
        """Judges a tool that an agent runs itself. Returns the reason if it must not run."""
        with ExitStack() as stack:
            span = stack.enter_context(traces.tool_span(name[:200], call_id, bench.scope.trace))
            traces.capture(span, "gen_ai.tool.call.arguments", args)
            passage = await self._examine(bench, call_id, name, args, is_native=True)
            passage.is_repeat = again
            if refusal := await self._admit(passage):
                traces.fail(span, "refused")
            else:
                # The span lasts until the agent reports the result, or the stretch ends.
                bench.sessions[f"span of {call_id}"] = span, bench.resources.enter_context(stack.pop_all())
            return refusal

    async def report(self, bench: Bench, call_id: str, result: ToolResult) -> None:
        if running := bench.sessions.pop(f"span of {call_id}", None):
            span, stack = running
            if result.is_error:
                traces.fail(span, "tool_error")
            traces.capture(span, "gen_ai.tool.call.result", result.text)
            stack.close()
        if task := bench.scope.task:
            if bench.workspace.keep:
                await bench.workspace.keep()
            await self._store.write(tasks.record, task, _finished(bench, call_id, result))

    async def _examine(self, bench: Bench, call_id: str, name: str, args: Json, *, is_native: bool) -> Passage:
        passage = await self.judge(bench, call_id, name, args, is_native=is_native)
        if self.catalogue.hooks and not passage.refusal:
            passage.refusal = await execution.objection(self.catalogue.hooks, bench, name, passage.args)
        return passage

    async def judge(self, bench: Bench, call_id: str, name: str, args: Json, *, is_native: bool = False) -> Passage:
        """Validates the call and asks policy. It records nothing and changes nothing."""
        tools = self.catalogue.tools
        passage = Passage(bench, call_id, name, await self.catalogue.find(name), args, [])
        if passage.tool and passage.tool.needs_task and bench.scope.task is None:
            passage.tool = None
        spec = passage.tool.spec if passage.tool else ToolSpec(name, "", {}, "changes", "native")
        if not is_listed(bench.scope, spec):
            passage.refusal = f"This task may not use {name[:200]}. Do not retry it."
            return passage
        calls = [(name, args)]
        if tool := passage.tool:
            try:
                passage.args = tool.prepare(bench, args)
            except (ToolError, PathError) as error:
                passage.refusal = str(error)
                return passage
            calls = [(name, passage.args), *tool.also_judged_as(passage.args)]
        elif not is_native or not _TOOL_NAME.fullmatch(name):
            passage.refusal = f"There is no tool {name[:200]!r}. {suggest(name, tools)}"
            return passage
        for judged, judged_args in calls:
            facts = {"name": judged, "effect": tools[judged].spec.effect if judged in tools else spec.effect}
            passage.decisions.append(bench.scope.decide("call", f"tool/{judged}", tool=facts, args=judged_args))
        if tool and tool.data and (objection := bench.scope.objection_to(tool.data)):
            passage.decisions.append(objection)
        if passage.deciding and passage.deciding.effect == "deny":
            passage.refusal = f"{passage.deciding.reason} Do not retry it."
        return passage

    async def _admit(self, passage: Passage) -> str | None:
        """Makes the intent, or the refusal, durable. Raises `ApprovalNeeded`."""
        if pending := await (self._clear_priced(passage) if passage.price else self._store.write(_clear, passage)):
            raise ApprovalNeeded(pending)
        return passage.refusal

    async def _clear_priced(self, passage: Passage) -> str | None:
        """The money is held first, so that a lack of it uses up no approval. The charge is written with the intent."""
        held = await charges.hold(self._queue, passage.bench.scope, passage.name, passage.call_id, passage.price)

        def clear(db: Db) -> str | None:
            pending = _clear(db, passage)
            charges.settle(db, held, is_due=not (pending or passage.refusal))
            return pending

        try:
            return await self._store.write(clear)
        except Exception:
            self._store.write_behind(charges.settle, held, is_due=False)
            raise


def _clear(db: Db, passage: Passage) -> str | None:
    """Returns the id of an approval that the call has to wait for."""
    scope, deciding = passage.bench.scope, passage.deciding
    if deciding and deciding.effect == "ask" and not (passage.refusal or passage.is_repeat):
        if scope.task is None:
            passage.refusal = f"This call needs an approval ({deciding.rule}). Submit it as a task."
        else:
            approval = seek_approval(db, scope, deciding, passage.name, passage.args)
            if approval.status == "pending":
                audit.record_decisions(db, scope.task_id, *passage.decisions)
                return approval.id
            passage.refusal = approval.refusal or None
    if passage.refusal:
        _record(db, passage, _finished(passage.bench, passage.call_id, ToolResult(passage.refusal, is_error=True)))
        return None
    if scope.task and not passage.only_reads:
        progress = scope.task.progress
        progress.touched_workspace = True
        progress.ran_processes |= passage.name == "shell"
        progress.changed_outside |= not (passage.tool and passage.tool.stays_in_workspace)
    _record(db, passage)
    return None


def _record(db: Db, passage: Passage, *result: NewEvent) -> None:
    scope, deciding = passage.bench.scope, passage.deciding
    audit.record_decisions(db, scope.task_id, *passage.decisions)
    if scope.task:
        requested = {
            "call_id": passage.call_id,
            "tool": passage.name,
            "args": passage.args,
            "effect": deciding and deciding.effect,
            "rule": deciding and deciding.rule and str(deciding.rule),
        }
        tasks.record(db, scope.task, events.new(EventType.TOOL_REQUESTED, requested), *result, is_intent=not result)
    elif not (passage.refusal or passage.price):
        charges.note_free(db, scope, passage.name, passage.call_id)


def _finished(bench: Bench, call_id: str, result: ToolResult) -> NewEvent:
    if result.is_error and bench.scope.task:
        bench.scope.task.progress.had_tool_errors = True
    return events.new(EventType.TOOL_FINISHED, {"call_id": call_id, "result": result})
