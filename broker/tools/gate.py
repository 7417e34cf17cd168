"""The one way to an action: validate, ask policy, wait for approval, record the intent, run."""

import re
from contextlib import ExitStack
from dataclasses import dataclass

from broker.errors import MustWait, suggest
from broker.events import TaskWaiting, ToolFinished, ToolRequested
from broker.executor import Json, ToolResult, ToolSpec
from broker.journal import approvals, tasks
from broker.ledger import audit
from broker.ledger.queue import HoldQueue
from broker.notifications import seek_approval, session_approvals
from broker.policy import SEVERITY, Decision
from broker.store import Db, Store
from broker.tasks.state import ShowedMessages, Touched
from broker.telemetry import traces
from broker.tools import charges, execution
from broker.tools.catalogue import Catalogue, is_listed
from broker.tools.tool import Tool, ToolContext, ToolError
from broker.workspaces.tree import PathError

_TOOL_NAME = re.compile(r"[\w.:/-]{1,200}")
MESSAGES_FIRST = (
    "Not run yet: a message has come that may bear on this call. If the call is still right, make it again, unchanged. "
    "The message:\n"
)
UNKNOWN_OUTCOME = (
    "The broker restarted while this call ran, so its outcome is unknown. Check what it did before you repeat it."
)


class ApprovalNeeded(MustWait):
    """The call waits for a person. Put to the gate again, it gets their answer."""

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
    approval: str = ""
    """The status of the one that it needed."""
    is_repeat: bool = False
    """Its intent is on record already, so any approval that it needed has been given."""

    @property
    def price(self) -> int:
        prices = self.context.scope.runtime.config.tool_prices
        return charges.price_of(prices, self.name) if prices and not self.refusal else 0

    @property
    def deciding(self) -> Decision | None:
        if len(self.decisions) == 1:
            return self.decisions[0]
        return max(self.decisions, key=lambda decision: SEVERITY.index(decision.effect), default=None)

    @property
    def is_free_to_run(self) -> bool:
        return not self.refusal and not self.price and all(decision.allowed for decision in self.decisions)

    @property
    def only_reads(self) -> bool:
        return self.tool is not None and self.tool.spec.effect == "reads"

    @property
    def may_touch(self) -> Touched:
        if self.only_reads:
            return Touched()
        stays_inside = self.tool is not None and self.tool.stays_in_workspace
        return Touched(workspace=True, processes=self.name == "shell", outside=not stays_inside)


class Gate:
    """Judges, records and runs tool calls."""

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
            if tool and tool.waits_for and not (call.refusal or interrupted):
                if context.scope.task:
                    raise tool.waits_for
                call.refusal = str(tool.waits_for)
            if interrupted and not (call.only_reads or (tool and tool.idempotent)):
                result = ToolResult(UNKNOWN_OUTCOME, is_error=True)
                await self.report(context, call_id, result)
            elif tool and call.only_reads and call.is_free_to_run:
                # Nothing rests on the record of a read: after a crash it is simply made again.
                result = await execution.run(tool, context, call.args, self.catalogue.hooks)
                await context.scope.record_result(self._store, lambda db: _record(db, call, result))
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
                # The span lasts until the agent reports the result, or the run ends.
                context.sessions[f"span of {call_id}"] = span, context.resources.enter_context(stack.pop_all())
            return refusal

    async def report(self, context: ToolContext, call_id: str, result: ToolResult) -> None:
        if running := context.sessions.pop(f"span of {call_id}", None):
            span, stack = running
            if result.is_error:
                traces.fail(span, "tool_error")
            traces.capture(span, "gen_ai.tool.call.result", result.text)
            stack.close()
        if writer := context.scope.writer:
            if context.workspace.keep:
                await context.workspace.keep()
            await writer.write(ToolFinished(call_id, result))

    async def _examine(
        self, context: ToolContext, call_id: str, name: str, args: Json, *, is_native: bool
    ) -> GatedCall:
        context.scope.check_pause()
        call = await self.judge(context, call_id, name, args, is_native=is_native)
        if self.catalogue.hooks and not call.refusal:
            call.refusal = await execution.objection(self.catalogue.hooks, context, name, call.args)
        return call

    async def judge(
        self, context: ToolContext, call_id: str, name: str, args: Json, *, is_native: bool = False
    ) -> GatedCall:
        """Validates the call and asks policy. It records nothing and changes nothing."""
        tools = self.catalogue.tools
        call = GatedCall(context, call_id, name, await self.catalogue.find(name, context.scope), args, [])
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
        await context.scope.read_budget(self._store)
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
        if scope.session:
            call.refusal = _ask_in_session(db, call, deciding)
        elif scope.task is None:
            call.refusal = f"This call needs an approval ({deciding.rule}). Submit it as a task."
        elif unseen := _unseen_messages(db, call.context):
            call.refusal = MESSAGES_FIRST + unseen
        else:
            approval = seek_approval(db, scope, deciding, call.name, call.args)
            if approval.status == "pending":
                audit.record_decisions(db, scope.task_id, *call.decisions)
                if call.context.stays_for_s:
                    call.context.stayed_for_call = call.call_id
                    call.context.writer.stay(db, TaskWaiting("approval", {"approval_id": approval.id}))
                return approval.id
            call.refusal, call.approval = approval.refusal or None, approval.status
    _record(db, call, ToolResult(call.refusal, is_error=True) if call.refusal else None)
    return None


def _ask_in_session(db: Db, call: GatedCall, asking: Decision) -> str | None:
    """Returns why the call does not run yet. An MCP client would give up long before a person answers."""
    scope, asked = call.context.scope, (call.name, call.args)
    approval = session_approvals.find(db, scope, asked) or session_approvals.request(db, scope, asking, asked, asked)
    asking.facts, call.approval = {**asking.facts, "approval_id": approval.id}, approval.status
    if approval.status != "pending":
        approvals.use_up(db, [approval.id])
    return None if approval.status == "approved" else session_approvals.why_not_run(scope, approval, asking)


def _unseen_messages(db: Db, context: ToolContext) -> str:
    """A call that needs a person's approval does not run past what people have said to the agent."""
    state = context.task.state
    unseen = tasks.messages_from_people(db, context.task.id, max(state.inbox_seq, state.shown_seq))
    if unseen and not (context.link and context.link.reads_inbox_between_calls):
        context.writer.note(ShowedMessages(unseen[-1].seq))
    return "\n".join(message.text for message in unseen)


def _record(db: Db, call: GatedCall, result: ToolResult | None) -> None:
    """Without a result, this is the intent to run the call."""
    scope, deciding = call.context.scope, call.deciding
    approval = call.approval if call.refusal else "approved"
    audit.record_decisions(db, scope.task_id, *call.decisions, session=scope.session_name, approval=approval)
    if scope.writer is None:
        if not (call.refusal or call.price):
            charges.note_free(db, scope, call.name, call.call_id)
        return
    # Policy has stopped asking, so no decision will end the wait.
    if call.context.stayed_for_call == call.call_id and not call.approval:
        tasks.end_stay(db, scope.task_id)
    effect, rule = (deciding.effect, str(deciding.rule) if deciding.rule else None) if deciding else (None, None)
    requested = ToolRequested(call.call_id, call.name, call.args, effect, rule)
    if result:
        scope.writer.record(db, requested, ToolFinished(call.call_id, result))
    else:
        scope.writer.record(db, requested, call.may_touch, is_intent=True)
