"""How full the fullest budget of a piece of work is, which policy sees as `budget.used`.

It is what was spent, over the limit with its top-ups. Holds do not count: they are worst cases, and most is given back.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

import orjson

from broker.ledger import balances
from broker.ledger.budgets import Account, Budgets
from broker.store import Db, Row, marks
from broker.util import clock
from broker.util.money import to_nano

READ_AT_ONCE = 500


def current(db: Db, budgets: Budgets, accounts: Sequence[Account]) -> float:
    if not accounts:
        return 0.0
    if not budgets.is_open:
        # The balances of a budget that is new or has changed do not yet show what its window has seen.
        return History(db, budgets, clock.now_ms()).used(accounts, seq=sys.maxsize)
    keys = [account.key for account in accounts]
    rows = db.all(f"SELECT account, spent, topped_up FROM balances WHERE account IN ({marks(keys)})", *keys)
    spent, topped_up = (Counter({row["account"]: row[name] for row in rows}) for name in ("spent", "topped_up"))
    return _fullest(accounts, spent, topped_up)


class History:
    """The same for past moments from `start_ms` on, worked out from the ledger. Ask about them in order."""

    def __init__(self, db: Db, budgets: Budgets, start_ms: int) -> None:
        self._budgets, self._spent, self._topped_up = budgets, Counter[str](), Counter[str]()
        for name in budgets.configs:
            before = balances.spent_in_ledger(db, budgets, name, start_ms, until_ms=start_ms)
            self._spent.update({account.key: cost for account, cost in before.items()})
        self._top_ups = list(_top_ups(db, budgets))
        self._charges = _charges(db, start_ms)
        self._next = next(self._charges, None)

    def used(self, accounts: Sequence[Account], seq: int) -> float:
        """As it stood before this place in the chain that the ledger shares with the audit log."""
        while (row := self._next) and row["seq"] < seq:
            for account in self._budgets.paid_by(row["payers"], row["labels"], row["at_ms"]):
                self._spent[account.key] += row["cost"]
            self._next = next(self._charges, None)
        while self._top_ups and self._top_ups[-1][0] < seq:
            _, key, amount = self._top_ups.pop()
            self._topped_up[key] += amount
        return _fullest(accounts, self._spent, self._topped_up)


def _fullest(accounts: Iterable[Account], spent: Counter[str], topped_up: Counter[str]) -> float:
    """A budget with no money at all is full."""
    sizes = ((account.key, account.limit + topped_up[account.key]) for account in accounts)
    return max((spent[key] / size if size > 0 else 1.0 for key, size in sizes), default=0.0)


def _charges(db: Db, start_ms: int) -> Iterator[Row]:
    sql = "SELECT seq, at_ms, payers, labels, cost FROM ledger WHERE seq > ? AND at_ms >= ? ORDER BY seq LIMIT ?"
    # The `+ 0` keeps the planner on the index by time.
    after = (db.all("SELECT MIN(seq + 0) AS first FROM ledger WHERE at_ms >= ?", start_ms)[0]["first"] or 2**62) - 1
    while rows := db.all(sql, after, start_ms, READ_AT_ONCE):
        yield from rows
        after = rows[-1]["seq"]


def _top_ups(db: Db, budgets: Budgets) -> Iterator[tuple[int, str, int]]:
    """Newest first: the place in the chain, the account and the amount."""
    # A partial index serves only a query that repeats its condition.
    where = "effect = '' AND effect <> 'allow' AND action IN ('top_up', 'top_up.undo')"
    for row in db.all(f"SELECT seq, at_ms, action, object, detail FROM audit WHERE {where} ORDER BY seq DESC"):
        name, detail = row["object"].removeprefix("budget/"), orjson.loads(row["detail"])
        if name in budgets.configs:
            account = budgets.account(name, detail["principal"], row["at_ms"])
            amount = to_nano(Decimal(detail["amount_usd"]))
            yield row["seq"], account.key, amount if row["action"] == "top_up" else -amount
