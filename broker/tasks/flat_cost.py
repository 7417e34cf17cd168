"""The charge for an executor that spends on its own account: held before it starts, and paid even if it is lost."""

from collections.abc import Awaitable, Callable
from decimal import Decimal

from broker.executor import Done, Failed, Parked, Result
from broker.journal import tasks
from broker.journal.tasks import Task
from broker.ledger import holds
from broker.ledger.holds import Hold
from broker.ledger.queue import HOLD_TIMEOUT_S, HoldQueue
from broker.scope import CallScope
from broker.store import Store
from broker.util.ids import new_id
from broker.util.money import to_nano

# A report beyond this is nonsense, and would overflow the books.
MAX_REPORTED_USD = Decimal(10**6)


async def charged(
    store: Store, queue: HoldQueue, scope: CallScope, task: Task, cost: int, work: Callable[[], Awaitable[Result]]
) -> Result:
    if task.state.charged:
        return await _paid_already(store, scope, task, cost, work)
    flat = scope.row("executor", "flat", cost=cost)
    expires_ms = flat.at_ms + int((task.spec.timeout_s + 2 * HOLD_TIMEOUT_S) * 1000)
    hold = Hold(new_id("run"), scope.accounts(flat.at_ms), flat, expires_ms, fixed=cost)
    await queue.place(hold, lambda db, _: tasks.record(db, task, is_intent=True))
    result = None
    try:
        result = await work()
        return result
    finally:
        task.state.charged = isinstance(result, Parked)
        row = None if isinstance(result, Failed) and result.never_started else flat
        if (reported := _reported(result)) > cost:
            row = flat._replace(basis="reported", cost=reported)
        await store.write(holds.settle, hold.id, row)


async def _paid_already(
    store: Store, scope: CallScope, task: Task, cost: int, work: Callable[[], Awaitable[Result]]
) -> Result:
    """Work that goes on after a wait owes only what it reports above its flat cost."""
    result = await work()
    task.state.charged = isinstance(result, Parked)
    if (excess := _reported(result) - cost) > 0:
        row = scope.row("executor", "reported", cost=excess)
        await store.write(holds.charge, scope.accounts(row.at_ms), row)
    return result


def _reported(result: Result | None) -> int:
    usd = result.reported_cost_usd if isinstance(result, Done | Failed) else None
    return to_nano(max(min(usd, MAX_REPORTED_USD), Decimal(0))) if usd and usd.is_finite() else 0
