"""The one way to an action: validate, ask policy, wait for approval, record the intent, run."""

import logging
import re
from dataclasses import dataclass

from broker.errors import BrokerError, suggest
from broker.executor import Json, ProcessError, ToolResult
from broker.journal import events, tasks
from broker.journal.events import EventType, NewEvent
from broker.ledger import audit
from broker.ledger.queue import HoldQueue
from broker.notifications import seek_approval
from broker.policy import SEVERITY, Decision
from broker.sandbox.workspace import PathError
from broker.store import Db, Store
from broker.telemetry import traces
from broker.tools import charges
from broker.tools.catalogue import Catalogue
from broker.tools.tool import Bench, Tool, ToolError

log = logging.getLogger(__name__)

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

    @property
    def price(self) -> int:
        prices = self.bench.scope.live.config.tool_prices
        return charges.price_of(prices, self.name) if prices and not self.refusal else 0

    @property
    def deciding(self) -> Decision | None:
        return max(self.decisions, key=lambda decision: SEVERITY.index(decision.effect), default=None)

    @property
    def only_reads(self) -> bool:
        return self.tool is not None and self.tool.spec.effect == "reads"


class Gate:
    def __init__(self, store: Store, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self._store = store
        self._queue = HoldQueue(store)

    async def call(self, bench: Bench, call_id: str, name: str, args: Json, *, interrupted: bool = False) -> ToolResult:
        """Runs one of the broker's tools. `interrupted` says that a crash came between its intent and its result."""
        with traces.tool_span(name[:200], call_id, bench.scope.trace) as span:
            passage = self._judge(bench, call_id, name, args, is_native=False)
            tool = passage.tool
            if interrupted and not (passage.only_reads or (tool and tool.idempotent)):
                result = ToolResult(UNKNOWN_OUTCOME, is_error=True)
                await self.report(bench, call_id, result)
            elif tool and passage.only_reads and passage.deciding and passage.deciding.allowed and not passage.price:
                # Nothing rests on the record of a read: after a crash it is simply made again.
                result = await _run(tool, passage)
                self._store.write_behind(_record, passage, _finished(call_id, result))
            elif refusal := await self._admit(passage):
                result = ToolResult(refusal, is_error=True)
            else:
                assert tool
                result = await _run(tool, passage)
                await self.report(bench, call_id, result)
            if result.is_error:
                traces.fail(span, "refused" if passage.refusal else "tool_error")
            traces.capture(span, "gen_ai.tool.call.arguments", args)
            traces.capture(span, "gen_ai.tool.call.result", result.text)
            return result

    async def authorize(self, bench: Bench, call_id: str, name: str, args: Json) -> str | None:
        """Judges a tool that an agent runs itself. Returns the reason if it must not run."""
        with traces.tool_span(name[:200], call_id, bench.scope.trace) as span:
            if refusal := await self._admit(self._judge(bench, call_id, name, args, is_native=True)):
                traces.fail(span, "refused")
            traces.capture(span, "gen_ai.tool.call.arguments", args)
            return refusal

    async def report(self, bench: Bench, call_id: str, result: ToolResult) -> None:
        if task := bench.scope.task:
            await self._store.write(tasks.record, task, _finished(call_id, result))

    def _judge(self, bench: Bench, call_id: str, name: str, args: Json, *, is_native: bool) -> Passage:
        tools = self.catalogue.tools
        passage = Passage(bench, call_id, name, tools.get(name), args, [])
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
            facts = {"name": judged, "effect": tools[judged].spec.effect if judged in tools else "changes"}
            passage.decisions.append(bench.scope.decide("call", f"tool/{judged}", tool=facts, args=judged_args))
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
    if deciding and deciding.effect == "ask":
        if scope.task is None:
            passage.refusal = f"This call needs an approval ({deciding.rule}). Submit it as a task."
        else:
            approval = seek_approval(db, scope, deciding, passage.name, passage.args)
            if approval.status == "pending":
                audit.record_decisions(db, scope.task_id, *passage.decisions)
                return approval.id
            passage.refusal = approval.refusal or None
    if passage.refusal:
        _record(db, passage, _finished(passage.call_id, ToolResult(passage.refusal, is_error=True)))
        return None
    if scope.task and not passage.only_reads:
        progress = scope.task.progress
        progress.touched_workspace = True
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


def _finished(call_id: str, result: ToolResult) -> NewEvent:
    return events.new(EventType.TOOL_FINISHED, {"call_id": call_id, "result": result})


async def _run(tool: Tool, passage: Passage) -> ToolResult:
    try:
        return await tool.run(passage.bench, passage.args)
    except (ToolError, PathError, ProcessError) as error:
        return ToolResult(str(error), is_error=True)
    except BrokerError:
        raise
    except Exception as error:
        log.exception("a tool failed", extra={"tool": passage.name, "task_id": passage.bench.scope.task_id})
        return ToolResult(f"{passage.name} failed ({type(error).__name__}). Its outcome is unknown.", is_error=True)
