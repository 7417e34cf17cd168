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
from broker.store import Db, Store
from broker.telemetry import traces
from broker.tools import charges, execution
from broker.tools.catalogue import Catalogue, is_listed
from broker.tools.tool import Tool, ToolContext, ToolError
from broker.workspaces.tree import PathError

_TOOL_NAME = re.compile(r"[\w.:/-]{1,200}")
UNKNOWN_OUTCOME = (
    "The broker restarted while this call ran, so its outcome is unknown. Check what it did before you repeat it."
)


class ApprovalNeeded(Exception):
    def __init__(self, approval_id: str) -> None:
        self.approval_id = approval_id


@dataclass(slots=True)
class GatedCall:
    """One call on its way through the gate."""

    context: ToolContext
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
        prices = self.context.scope.live.config.tool_prices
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

    async def call(
        self, context: ToolContext, call_id: str, name: str, args: Json, *, interrupted: bool = False
    ) -> ToolResult:
        """Runs one of the broker's tools. `interrupted` says that a crash came between its intent and its result."""
        with traces.tool_span(name[:200], call_id, context.scope.trace) as span:
            call = await self._examine(context, call_id, name, args, is_native=False)
            tool, call.is_repeat = call.tool, interrupted
            if interrupted and not (call.only_reads or (tool and tool.idempotent)):
                result = ToolResult(UNKNOWN_OUTCOME, is_error=True)
                await self.report(context, call_id, result)
            elif tool and call.only_reads and call.is_free_to_run:
                # Nothing rests on the record of a read: after a crash it is simply made again.
                result = await execution.run(tool, context, call.args, self.catalogue.hooks)
                recording = self._store.write_behind(_record, call, _finished(context, call_id, result))
                if context.scope.task:
                    context.scope.task.rest_on(recording)
            elif refusal := await self._admit(call):
                result = ToolResult(refusal, is_error=True)
            else:
                assert tool
                result = await execution.run(tool, context, call.args, self.catalogue.hooks)
                await self.report(context, call_id, result)
            if result.is_error:
                traces.fail(span, "refused" if call.refusal else "tool_error")
            traces.capture(span, "gen_ai.tool.call.arguments", args)
            traces.capture(span, "gen_ai.tool.call.result", result.text)
            return result

    async def authorize(
        self, context: ToolContext, call_id: str, name: str, args: Json, *, again: bool = False
    ) -> str | None:
        """Judges a tool that an agent runs itself. Returns the reason if it must not run."""
        with ExitStack() as stack:
            span = stack.enter_context(traces.tool_span(name[:200], call_id, context.scope.trace))
            traces.capture(span, "gen_ai.tool.call.arguments", args)
            call = await self._examine(context, call_id, name, args, is_native=True)
            call.is_repeat = again
            if refusal := await self._admit(call):
                traces.fail(span, "refused")
            else:
                # The span lasts until the agent reports the result, or the stretch ends.
                context.sessions[f"span of {call_id}"] = span, context.resources.enter_context(stack.pop_all())
            return refusal

    async def report(self, context: ToolContext, call_id: str, result: ToolResult) -> None:
        if running := context.sessions.pop(f"span of {call_id}", None):
            span, stack = running
            if result.is_error:
                traces.fail(span, "tool_error")
            traces.capture(span, "gen_ai.tool.call.result", result.text)
            stack.close()
        if task := context.scope.task:
            if context.workspace.keep:
                await context.workspace.keep()
            await self._store.write(tasks.record, task, _finished(context, call_id, result))

    async def _examine(
        self, context: ToolContext, call_id: str, name: str, args: Json, *, is_native: bool
    ) -> GatedCall:
        call = await self.judge(context, call_id, name, args, is_native=is_native)
        if self.catalogue.hooks and not call.refusal:
            call.refusal = await execution.objection(self.catalogue.hooks, context, name, call.args)
        return call

    async def judge(
        self, context: ToolContext, call_id: str, name: str, args: Json, *, is_native: bool = False
    ) -> GatedCall:
        """Validates the call and asks policy. It records nothing and changes nothing."""
        tools = self.catalogue.tools
        call = GatedCall(context, call_id, name, await self.catalogue.find(name), args, [])
        if call.tool and call.tool.needs_task and context.scope.task is None:
            call.tool = None
        spec = call.tool.spec if call.tool else ToolSpec(name, "", {}, "changes", "native")
        if not is_listed(context.scope, spec):
            call.refusal = f"This task may not use {name[:200]}. Do not retry it."
            return call
        calls = [(name, args)]
        if tool := call.tool:
            try:
                call.args = tool.prepare(context, args)
            except (ToolError, PathError) as error:
                call.refusal = str(error)
                return call
            calls = [(name, call.args), *tool.also_judged_as(call.args)]
        elif not is_native or not _TOOL_NAME.fullmatch(name):
            call.refusal = f"There is no tool {name[:200]!r}. {suggest(name, tools)}"
            return call
        for judged, judged_args in calls:
            facts = {"name": judged, "effect": tools[judged].spec.effect if judged in tools else spec.effect}
            call.decisions.append(context.scope.decide("call", f"tool/{judged}", tool=facts, args=judged_args))
        if tool and tool.data and (objection := context.scope.objection_to(tool.data)):
            call.decisions.append(objection)
        if call.deciding and call.deciding.effect == "deny":
            call.refusal = f"{call.deciding.reason} Do not retry it."
        return call

    async def _admit(self, call: GatedCall) -> str | None:
        """Makes the intent, or the refusal, durable. Raises `ApprovalNeeded`."""
        if pending := await (self._clear_priced(call) if call.price else self._store.write(_clear, call)):
            raise ApprovalNeeded(pending)
        return call.refusal

    async def _clear_priced(self, call: GatedCall) -> str | None:
        """The money is held first, so that a lack of it uses up no approval. The charge is written with the intent."""
        held = await charges.hold(self._queue, call.context.scope, call.name, call.call_id, call.price)

        def clear(db: Db) -> str | None:
            pending = _clear(db, call)
            charges.settle(db, held, is_due=not (pending or call.refusal))
            return pending

        try:
            return await self._store.write(clear)
        except Exception:
            self._store.write_behind(charges.settle, held, is_due=False)
            raise


def _clear(db: Db, call: GatedCall) -> str | None:
    """Returns the id of an approval that the call has to wait for."""
    scope, deciding = call.context.scope, call.deciding
    if deciding and deciding.effect == "ask" and not (call.refusal or call.is_repeat):
        if scope.task is None:
            call.refusal = f"This call needs an approval ({deciding.rule}). Submit it as a task."
        else:
            approval = seek_approval(db, scope, deciding, call.name, call.args)
            if approval.status == "pending":
                audit.record_decisions(db, scope.task_id, *call.decisions)
                return approval.id
            call.refusal = approval.refusal or None
    if call.refusal:
        _record(db, call, _finished(call.context, call.call_id, ToolResult(call.refusal, is_error=True)))
        return None
    if scope.task and not call.only_reads:
        state = scope.task.state
        state.touched_workspace = True
        state.ran_processes |= call.name == "shell"
        state.changed_outside |= not (call.tool and call.tool.stays_in_workspace)
    _record(db, call)
    return None


def _record(db: Db, call: GatedCall, *result: NewEvent) -> None:
    scope, deciding = call.context.scope, call.deciding
    audit.record_decisions(db, scope.task_id, *call.decisions)
    if scope.task:
        requested = {
            "call_id": call.call_id,
            "tool": call.name,
            "args": call.args,
            "effect": deciding and deciding.effect,
            "rule": deciding and deciding.rule and str(deciding.rule),
        }
        tasks.record(db, scope.task, events.new(EventType.TOOL_REQUESTED, requested), *result, is_intent=not result)
    elif not (call.refusal or call.price):
        charges.note_free(db, scope, call.name, call.call_id)


def _finished(context: ToolContext, call_id: str, result: ToolResult) -> NewEvent:
    if result.is_error and context.scope.task:
        context.scope.task.state.had_tool_errors = True
    return events.new(EventType.TOOL_FINISHED, {"call_id": call_id, "result": result})
