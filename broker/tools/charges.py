"""The price of a tool call: held before the call is admitted, and charged once it is let through."""

from collections.abc import Mapping
from decimal import Decimal

from broker.ledger import holds, rows
from broker.ledger.holds import Hold
from broker.ledger.queue import HOLD_TIMEOUT_S, HoldQueue
from broker.ledger.rows import LedgerRow
from broker.policy.patterns import matches
from broker.scope import CallScope
from broker.store import Db
from broker.util.ids import new_id
from broker.util.jsontext import dumps
from broker.util.money import to_nano


def price_of(prices: Mapping[str, Decimal], tool: str) -> int:
    """A tool's own name wins over a pattern, and then the first pattern that matches."""
    usd = prices.get(tool)
    if usd is None:
        usd = next((usd for pattern, usd in prices.items() if matches(pattern, tool)), None)
    return to_nano(usd) if usd else 0


async def hold(queue: HoldQueue, scope: CallScope, tool: str, call_id: str, price: int) -> Hold:
    """Raises `OutOfMoney`."""
    row = _row(scope, tool, call_id, price)
    held = Hold(new_id("use"), scope.accounts(row.at_ms), row, row.at_ms + int(3 * HOLD_TIMEOUT_S * 1000), fixed=price)
    await queue.place(held, lambda db, cap: None)
    return held


def settle(db: Db, held: Hold, *, is_due: bool) -> None:
    holds.settle(db, held.id, held.fallback if is_due else None)


def note_free(db: Db, scope: CallScope, tool: str, call_id: str) -> None:
    """A call outside a task has no journal, so the ledger shows it even when it costs nothing."""
    rows.append(db, _row(scope, tool, call_id, 0))


def _row(scope: CallScope, tool: str, call_id: str, price: int) -> LedgerRow:
    return scope.row("tool", "flat", tool=tool, cost=price, detail=dumps({"call_id": call_id[:200]}))
