"""Money is held before it can be spent, and each hold is resolved once."""

from collections.abc import Sequence
from typing import Literal

import orjson
from msgspec import Struct

from broker.errors import BrokerError
from broker.ledger import rows, terms
from broker.ledger.budgets import Account, is_budget
from broker.ledger.rows import LedgerRow
from broker.store import Db, Row, marks
from broker.util.jsontext import dumps
from broker.util.money import MILLION, cost_of_tokens, to_usd

FREED = "holds"
SPENT = "budget_spent"
LARGE_CAP_SHARE = 4
BUSY_RETRY_S = 5
AT_A_TIME = 500


class Hold(Struct):
    """The most that one piece of work could cost, and the accounts that would pay."""

    id: str
    accounts: Sequence[Account]
    fallback: LedgerRow
    """Is charged if the holder is never heard from: at its own cost, if it has a lower one, or else the held amount."""
    expires_ms: int
    fixed: int
    """The part of the worst case that no output cap changes."""
    output_rate: int = 0
    """Nano-dollars for a million tokens of cap."""
    cap: int = 0
    least_cap: int = 0
    usual_cap: int | None = None
    """Above this, a cap is cut to fit a part of the free room, so that it cannot make parallel calls wait."""
    rooms: "Sequence[Room]" = ()
    """What its accounts had left when it was last tried."""

    @property
    def least_amount(self) -> int:
        return self.amount(self.least_cap)

    def amount(self, cap: int) -> int:
        return self.fixed + cost_of_tokens(cap, self.output_rate)

    def cap_within(self, money: int) -> int:
        """The largest cap that the money covers, or -1."""
        if self.amount(self.cap) <= max(money, 0):
            return self.cap
        return (money - self.fixed) * MILLION // self.output_rate if money >= self.fixed else -1


class Room(Struct, frozen=True):
    """What is left in an account, and how much of that is held."""

    account: Account
    unspent: int
    held: int

    @property
    def free(self) -> int:
        return self.unspent - self.held


class Crowded(Exception):
    """The hold would fit, but for other holds."""

    def __init__(self, account: Account, amount: int) -> None:
        self.account, self.amount = account, amount


class OutOfMoney(BrokerError):
    """An account cannot cover a hold: because it is spent, or because calls under way still hold it."""

    def __init__(self, room: Room, needed: int) -> None:
        self.room, self.needed = room, needed
        budget = room.account.budget
        left, cost = f"${to_usd(max(room.unspent, 0))} left", f"this may cost ${to_usd(needed)}"
        if room.unspent >= needed:
            whose, extra = (f"Budget {budget!r}", {"budget": budget}) if budget else ("The task's limit", {})
            detail = f"{whose} has {left}, but calls under way hold ${to_usd(room.held)}, and {cost}. Try again soon."
            super().__init__(429, "budget_busy", detail, retry_after_s=BUSY_RETRY_S, **extra)
        elif budget:
            fix = "Top it up, raise its limit_usd, or wait for its next window."
            super().__init__(402, "budget_exhausted", f"Budget {budget!r} has {left}, and {cost}. {fix}", budget=budget)
        else:
            limit = f"The task's limit of ${to_usd(room.account.limit)}"
            super().__init__(402, "max_cost", f"{limit} has {left}, and {cost}. Raise limits.max_cost_usd.")


def rooms(db: Db, accounts: Sequence[Account]) -> list[Room]:
    keys = [account.key for account in accounts]
    found = db.all(
        f"SELECT account, topped_up - spent AS net, held FROM balances WHERE account IN ({marks(keys)})", *keys
    )
    balances = {row["account"]: row for row in found}
    return [
        Room(a, a.limit + row["net"], row["held"]) if (row := balances.get(a.key)) else Room(a, a.limit, 0)
        for a in accounts
    ]


def rooms_for(db: Db, hold: Hold) -> list[Room]:
    """For the unit that places a hold. It first gives the hold the budgets that only the store knows of."""
    hold.accounts = terms.accounts_for(db, hold.accounts, hold.fallback)
    hold.rooms = found = rooms(db, hold.accounts)
    return found


def shortfall(db: Db, accounts: Sequence[Account], needed: int) -> OutOfMoney | None:
    """The refusal that this much would meet even once all holds were released."""
    short = [room for room in rooms(db, accounts) if room.unspent < needed] if accounts and needed else []
    return OutOfMoney(short[0], needed) if short else None


def fit(available: Sequence[Room], hold: Hold, *, patient: bool) -> int:
    """The cap, lowered when money is short. When only other holds are in the way, a patient caller gets `Crowded`."""
    cap = hold.cap
    share = LARGE_CAP_SHARE if hold.usual_cap is not None and cap > hold.usual_cap else 1
    if cap >= hold.least_cap and hold.amount(cap) * share <= min([room.free for room in available], default=0):
        return cap
    for room in available:
        if hold.usual_cap is not None and cap > hold.usual_cap:
            cap = min(cap, max(hold.usual_cap, hold.cap_within(room.free // LARGE_CAP_SHARE)))
        cap = min(cap, hold.cap_within(room.unspent if patient else room.free))
        if cap < hold.least_cap:
            raise OutOfMoney(room, hold.least_amount)
    amount = hold.amount(cap)
    for room in available:
        if amount > max(room.free, 0):
            raise Crowded(room.account, amount)
    return cap


def insert(db: Db, hold: Hold, cap: int) -> None:
    amount = hold.amount(cap)
    add(db, hold.accounts, "held", amount)
    db.run(
        "INSERT INTO holds (id, task_id, amount, expires_ms, accounts, fallback) VALUES (?, ?, ?, ?, ?, ?)",
        hold.id,
        hold.fallback.task_id,
        amount,
        hold.expires_ms,
        dumps([account.key for account in hold.accounts]),
        dumps(hold.fallback._asdict()),
    )


def amounts(db: Db, ids: Sequence[str]) -> dict[str, int]:
    """Of those of these holds that are still open."""
    batches = (ids[start : start + AT_A_TIME] for start in range(0, len(ids), AT_A_TIME))
    found = (db.all(f"SELECT id, amount FROM holds WHERE id IN ({marks(some)})", *some) for some in batches)
    return {row["id"]: row["amount"] for batch in found for row in batch}


def add(db: Db, accounts: Sequence[Account], column: Literal["held", "spent", "topped_up"], amount: int) -> None:
    db.many(
        f"INSERT INTO balances (account, budget, window_ms, member, {column}) VALUES (?, ?, ?, ?, ?) "
        f"ON CONFLICT (account) DO UPDATE SET {column} = balances.{column} + excluded.{column}",
        [(a.key, a.budget, a.window_ms, a.member, amount) for a in accounts],
    )


def settle(db: Db, hold_id: str, row: LedgerRow | None) -> None:
    """Charges the row, which may exceed the hold. Without a row the money is released. A second call does nothing."""
    if hold := db.one("SELECT id, amount, accounts FROM holds WHERE id = ?", hold_id):
        _close(db, hold, row)
    elif hold := db.one("SELECT * FROM abandoned_holds WHERE id = ?", hold_id):
        _correct(db, hold, row)


def charge(db: Db, accounts: Sequence[Account], row: LedgerRow) -> None:
    """Books money that has already gone, or come back, whether or not it fits."""
    accounts = terms.accounts_for(db, accounts, row)
    add(db, accounts, "spent", row.cost)
    _book(db, [account.key for account in accounts], row)


def abandon(db: Db, *, task_id: str = "", expired_by_ms: int = 0) -> None:
    """Charges holds whose holder is gone, since the call may have reached the provider."""
    condition, value = ("task_id = ?", task_id) if task_id else ("expires_ms <= ?", expired_by_ms)
    for hold in db.all(f"SELECT * FROM holds WHERE {condition} ORDER BY id", value):
        kept = [hold[column] for column in ("id", "amount", "accounts", "fallback")]
        db.run("INSERT INTO abandoned_holds (id, amount, accounts, fallback) VALUES (?, ?, ?, ?)", *kept)
        _close(db, hold, _estimate(hold))


def _estimate(hold: Row) -> LedgerRow:
    row = LedgerRow(**orjson.loads(hold["fallback"]))
    return _noting(
        row._replace(cost=min(row.cost or hold["amount"], hold["amount"])), hold=hold["id"], reason="abandoned"
    )


def _close(db: Db, hold: Row, row: LedgerRow | None) -> None:
    keys = orjson.loads(hold["accounts"])
    db.run("DELETE FROM holds WHERE id = ?", hold["id"])
    _move(db, keys, released=hold["amount"], spent=row.cost if row else 0)
    if row:
        overrun = row.cost - hold["amount"]
        _book(db, keys, _noting(row, overrun_usd=to_usd(overrun)) if overrun > 0 else row)


def _correct(db: Db, hold: Row, row: LedgerRow | None) -> None:
    """Takes the estimate back and books the truth, each under its own basis, so that totals by basis come right."""
    keys, estimate = orjson.loads(hold["accounts"]), _estimate(hold)
    db.run("DELETE FROM abandoned_holds WHERE id = ?", hold["id"])
    if row and (row.basis, row.cost) == (estimate.basis, estimate.cost):
        return
    _move(db, keys, released=0, spent=(row.cost if row else 0) - estimate.cost)
    _book(db, keys, _noting(estimate._replace(type="adjustment", cost=-estimate.cost), reason="estimate_reversed"))
    if row:
        _book(db, keys, _noting(row._replace(type="adjustment"), hold=hold["id"], reason="settled_late"))


def _move(db: Db, keys: Sequence[str], *, released: int, spent: int) -> None:
    query = f"UPDATE balances SET held = held - ?, spent = spent + ? WHERE account IN ({marks(keys)})"
    db.run(query, released, spent, *keys)
    db.announce(FREED)


def _book(db: Db, keys: Sequence[str], row: LedgerRow) -> None:
    rows.append(db, row)
    if row.basis == "estimated" and (of_tasks := [key for key in keys if not is_budget(key)]):
        db.run(
            f"UPDATE balances SET estimated = estimated + ? WHERE account IN ({marks(of_tasks)})", row.cost, *of_tasks
        )
    for key in keys:
        if row.cost and is_budget(key):
            db.announce(SPENT, key)


def _noting(row: LedgerRow, **notes: str) -> LedgerRow:
    return row._replace(detail=dumps(orjson.loads(row.detail) | notes))
