"""Work that a lack of money has stopped. A call needs room for its worst case, so a budget seldom gets to zero."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from broker.journal import tasks, workload
from broker.ledger import audit, holds
from broker.ledger.budgets import Account
from broker.ledger.holds import OutOfMoney
from broker.ledger.rows import LedgerRow
from broker.store import Db
from broker.tasks.state import Task
from broker.util.money import to_usd

READ_AT_ONCE = 500


class Waiter(NamedTuple):
    """A task that waits for money, and what its next call may cost."""

    task_id: str
    principal: str
    team: str
    needed: int


def record(db: Db, refusal: OutOfMoney, work: LedgerRow) -> None:
    account = refusal.room.account
    object = f"budget/{account.budget}" if account.budget else "limits.max_cost_usd"
    detail = {"reason": refusal.detail, "needed_usd": to_usd(refusal.needed)}
    audit.record_lack_of_money(db, work.principal, work.team, work.task_id, object, detail)
    if account.budget:
        db.run("DELETE FROM budget_stops WHERE budget = ? AND window_ms < ?", account.budget, account.window_ms)
        db.run(
            "INSERT INTO budget_stops (account, budget, window_ms, member, needed, free) VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (account) DO UPDATE SET needed = excluded.needed, free = excluded.free",
            *(account.key, account.budget, account.window_ms, account.member, refusal.needed, refusal.room.free),
        )
        db.announce(holds.SPENT, account.key)


def refused(db: Db, name: str, window_ms: int, limit: int) -> dict[str, int]:
    """By member, the cost of the last call refused, where it would still not fit and no smaller one has run since."""
    rows = db.all(
        "SELECT stops.member, needed, free, COALESCE(topped_up - spent, 0) AS net FROM budget_stops stops "
        "LEFT JOIN balances ON balances.account = stops.account WHERE stops.budget = ? AND stops.window_ms = ?",
        *(name, window_ms),
    )
    return {row["member"]: row["needed"] for row in rows if row["free"] <= limit + row["net"] < row["needed"]}


def waiting(db: Db, accounts_of: Callable[[Task], Sequence[Account]]) -> dict[tuple[str, str], list[Waiter]]:
    """By budget and member, the tasks whose next call does not fit, oldest first."""
    found, unspent = defaultdict[tuple[str, str], list[Waiter]](list), dict[str, int]()
    for row in workload.budget_waiters(db, READ_AT_ONCE):
        waiter = Waiter(row["id"], row["principal"], row["team"], workload.money_needed(db, row))
        accounts = accounts_of(tasks.from_row(row))
        if unseen := [account for account in accounts if account.key not in unspent]:
            unspent |= {room.account.key: room.unspent for room in holds.rooms(db, unseen)}
        for account in accounts:
            if unspent[account.key] < waiter.needed:
                found[str(account.budget), account.member].append(waiter)
    return dict(found)


def missing(unspent: int, refused_cost: int, waiters: Sequence[Waiter]) -> int:
    """The least top-up with which each waiting task, or else the refused call, could go on."""
    wanted = max(refused_cost, sum(waiter.needed for waiter in waiters))
    return max(wanted - unspent, 0) if wanted else 0
