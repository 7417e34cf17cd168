"""Budget accounts outside the path of a call: opening them, topping them up, and reading them."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from itertools import product
from typing import NamedTuple
from zoneinfo import ZoneInfo

import orjson

from broker.ledger import holds, reports, terms
from broker.ledger.budgets import Account, Budgets, Coverage, window
from broker.store import Db, Store
from broker.util import clock
from broker.util.jsontext import dumps

SHORTEST_TREND = 1 / 24
"""Of a window. Its first few minutes say little about the rest."""
LEASE_MS = 10_000


class Balance(NamedTuple):
    """One member's share of a budget's window."""

    member: str
    spent: int = 0
    held: int = 0
    topped_up: int = 0


class Opening(NamedTuple):
    """A node's budgets, on their way into the store."""

    budgets: Budgets
    is_shared: bool
    """Other nodes may have other budgets."""
    is_renewal: bool


async def ensure_open(store: Store, budgets: Budgets) -> None:
    """A budget that is new or has changed starts from what its window has already seen."""
    if not budgets.is_open:
        await store.write(open_all, budgets, is_shared=store.is_shared)
        budgets.is_open = True


def open_all(db: Db, budgets: Budgets, *, is_shared: bool = False, is_renewal: bool = False) -> None:
    """In a cluster, a budget stays in the store while any node renews it, and the last to open it sets its coverage."""
    # Put off twice: the first round of `at_commit` adds this batch's rows to the roll-ups, which opening then reads.
    db.at_commit(_next_round, Opening(budgets, is_shared, is_renewal))


def _next_round(db: Db, openings: list[Opening]) -> None:
    db.at_commit(_open_changed, next((each for each in reversed(openings) if not each.is_renewal), openings[-1]))


def _open_changed(db: Db, openings: list[Opening]) -> None:
    [(budgets, is_shared, is_renewal)], now = openings, clock.now_ms()
    rows = db.all("SELECT * FROM budget_terms")
    known = {row["name"]: Coverage(*orjson.loads(row["terms"])) for row in rows}
    uncounted = {row["name"] for row in rows if row["limit_usd"] is None}
    leased = {row["name"] for row in rows if is_shared and row["kept_until_ms"] > now}
    before = {name: coverage for name, coverage in known.items() if budgets.coverages.get(name) != coverage}
    staying = {name for name in before.keys() & leased if is_renewal or name not in budgets.configs}
    wanted = {name: coverage for name, coverage in budgets.coverages.items() if name not in staying}
    after = {name: coverage for name, coverage in wanted.items() if known.get(name) != coverage}
    db.many("DELETE FROM budget_terms WHERE name = ?", [(name,) for name in before.keys() - staying])
    db.many(
        "INSERT INTO budget_terms (name, terms, limit_usd, kept_until_ms) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (name) DO UPDATE SET limit_usd = excluded.limit_usd, kept_until_ms = excluded.kept_until_ms",
        [(name, dumps([*c]), str(budgets.configs[name].limit_usd), now + LEASE_MS) for name, c in wanted.items()],
    )
    db.cache.pop(terms.stored, None)
    for name in wanted:
        if name in after or name in uncounted:
            _open(db, budgets, name)
    _move_top_ups(db, budgets, before, after, staying)


def _move_top_ups(
    db: Db, budgets: Budgets, before: Mapping[str, Coverage], after: Mapping[str, Coverage], staying: Container[str]
) -> None:
    """An account's key has its budget's name and its window's start, and an edit can change both."""
    now, moves = clock.now_ms(), []
    for old, new in _successors(before, after).items():
        start_ms, _ = window(before[old].per, ZoneInfo(before[old].timezone), now)
        for row in db.all("SELECT * FROM balances WHERE budget = ? AND window_ms = ? AND topped_up > 0", old, start_ms):
            if bool(row["member"]) == bool(after[new].each):
                account = budgets.account(new, row["member"], now)
                # While other nodes have the old name, both have the top-up. A rename back must not double it.
                emptied = account.key if old in staying else row["account"]
                db.run("UPDATE balances SET topped_up = 0 WHERE account = ?", emptied)
                made = [each["id"] for each in db.all("SELECT id FROM top_ups WHERE account = ?", row["account"])]
                moves.append((account, row["topped_up"], made))
    # Only now, since two budgets may have swapped names.
    for account, amount, made in moves:
        db.many("UPDATE top_ups SET account = ? WHERE id = ?", [(account.key, top_up_id) for top_up_id in made])
        holds.add(db, [account], "topped_up", amount)
        db.announce(holds.FREED)


def _successors(before: Mapping[str, Coverage], after: Mapping[str, Coverage]) -> dict[str, str]:
    """What each budget that was edited or removed is now called. The surest signs come first."""
    signs: list[Callable[[str, Coverage], object]] = [
        lambda name, coverage: coverage,
        lambda name, coverage: (name, coverage.subject),
        lambda name, coverage: (coverage.subject, coverage.per, coverage.each),
        lambda name, coverage: name,
    ]
    found: dict[str, str] = {}
    for sign, old, new in product(signs, sorted(before), after):
        if sign(old, before[old]) == sign(new, after[new]) and old not in found and new not in found.values():
            found[old] = new
    return found


def spent_in_ledger(db: Db, budgets: Budgets, name: str, now_ms: int, until_ms: int | None = None) -> Counter[Account]:
    """What each account of a budget has spent in the window of `now_ms`, by the roll-ups."""
    budget, spent = budgets.configs[name], Counter[Account]()
    start_ms, end_ms = window(budget.per, budget.timezone, now_ms)
    key, _, value = budget.subject.removeprefix(reports.LABEL).partition("=")
    labels = {key: value} if budget.subject.startswith(reports.LABEL) else {}
    selection = reports.Selection(labels=labels, start_ms=start_ms, end_ms=end_ms if until_ms is None else until_ms)
    for (payers,), (cost, *_) in reports.spend(db, selection, ["payers"]).items():
        spent.update({a: cost for a in budgets.paid_by(payers, dumps(labels), now_ms) if a.budget == name})
    return spent


def _open(db: Db, budgets: Budgets, name: str) -> None:
    budget, now = budgets.configs[name], clock.now_ms()
    start_ms, end_ms = window(budget.per, budget.timezone, now)
    spent, held = spent_in_ledger(db, budgets, name, now), Counter[Account]()
    for table in "holds", "abandoned_holds":
        for hold in db.all(f"SELECT * FROM {table}"):
            row = orjson.loads(hold["fallback"])
            if start_ms <= row["at_ms"] < end_ms:
                covering = [a for a in budgets.paid_by(row["payers"], row["labels"], now) if a.budget == name]
                held.update(dict.fromkeys(covering, hold["amount"] if table == "holds" else 0))
                kept = [key for key in orjson.loads(hold["accounts"]) if not key.startswith(f"{name}/")]
                keys = dumps(kept + [account.key for account in covering])
                db.run(f"UPDATE {table} SET accounts = ? WHERE id = ?", keys, hold["id"])
    db.run("UPDATE balances SET spent = 0, held = 0 WHERE budget = ? AND window_ms = ?", name, start_ms)
    for account in spent.keys() | held.keys():
        holds.add(db, [account], "spent", spent[account])
        holds.add(db, [account], "held", held[account])
        db.announce(holds.SPENT, account.key)


def of_window(db: Db, name: str, window_ms: int) -> list[Balance]:
    query = "SELECT member, spent, held, topped_up FROM balances WHERE budget = ? AND window_ms = ? ORDER BY member"
    return [Balance(**dict(row)) for row in db.all(query, name, window_ms)]


def forecast(spent: int, start_ms: int, end_ms: int, now_ms: int) -> int:
    """What the window will have cost if spending goes on at its rate so far."""
    elapsed_ms = max(now_ms - start_ms, int((end_ms - start_ms) * SHORTEST_TREND))
    return spent + spent * (end_ms - now_ms) // elapsed_ms
