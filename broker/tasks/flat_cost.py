"""An executor's `cost_usd`: held before it starts, and paid even if the work is lost."""

from collections.abc import Awaitable, Callable
from decimal import Decimal

from broker.executor import Done, Failed, Parked, Result
from broker.ledger import holds
from broker.ledger.holds import Hold
from broker.ledger.queue import HOLD_TIMEOUT_S, HoldQueue
from broker.routing.executors import Executor
from broker.scope import CallScope
from broker.tasks.state import FlatCost
from broker.util.ids import new_id
from broker.util.money import to_nano

# A report beyond this is nonsense, and would overflow the books.
MAX_REPORTED_USD = Decimal(10**6)


async def charged(
    queue: HoldQueue, scope: CallScope, executor: Executor, work: Callable[[], Awaitable[Result]]
) -> Result:
    """A metered executor pays once for each attempt. One on its own account pays each time that it starts anew."""
    writer, cost, is_metered = scope.writer, executor.flat_cost, executor.guarantees.metered
    assert writer and cost is not None
    if writer.task.state.charged:
        result = await work()
        writer.note(FlatCost(is_paid=is_metered or isinstance(result, Parked)))
        if (excess := _reported(result) - cost) > 0:
            extra = scope.row("executor", "reported", cost=excess)
            await writer.store.write(holds.charge, scope.accounts(extra.at_ms), extra)
        return result
    flat = scope.row("executor", "flat", cost=cost)
    expires_ms = flat.at_ms + int((writer.task.spec.timeout_s + 2 * HOLD_TIMEOUT_S) * 1000)
    hold = Hold(new_id("run"), scope.accounts(flat.at_ms), flat, expires_ms, fixed=cost)
    # A crash charges the hold, so the run after it must find the cost paid.
    await queue.place(hold, lambda db, _: writer.record(db, FlatCost(is_paid=is_metered), is_intent=True))
    outcome: Result | None = None
    try:
        outcome = await work()
        return outcome
    finally:
        row = None if isinstance(outcome, Failed) and outcome.never_started else flat
        if (reported := _reported(outcome)) > cost:
            row = flat._replace(basis="reported", cost=reported)
        writer.note(FlatCost(is_paid=is_metered or isinstance(outcome, Parked)))
        await writer.store.write(holds.settle, hold.id, row)


def _reported(result: Result | None) -> int:
    usd = result.reported_cost_usd if isinstance(result, Done | Failed) else None
    return to_nano(max(min(usd, MAX_REPORTED_USD), Decimal(0))) if usd and usd.is_finite() else 0
