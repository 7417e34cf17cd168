"""Checking the books against themselves: the hash chain, a head from earlier, the roll-ups and the balances."""

import heapq
from collections import Counter
from collections.abc import Iterator
from typing import Any

import orjson

from broker.journal import tasks
from broker.ledger import balances, chain, rollups, terms
from broker.ledger.audit import AUDIT
from broker.ledger.budgets import is_budget, window
from broker.ledger.rollups import DAY_MS, DIMENSIONS, HOUR_MS, MEASURES, SUMS, Totals
from broker.ledger.rows import LEDGER
from broker.schemas.books import Fault, Verification
from broker.store import Db, Row
from broker.util import clock
from broker.util.money import to_usd

PAGE = 5000


def head(db: Db) -> str:
    [row] = db.all("SELECT seq, hash FROM chain_head")
    return f"{row['seq']}:{row['hash']}"


def verify(db: Db, earlier_head: str | None = None, *, with_balances: bool = True) -> Verification:
    """Needs one snapshot throughout."""
    now = head(db)
    fault = _check_chain(db, now, earlier_head) or _check_rollups(db)
    if with_balances and not fault:
        held = _held(db)
        fault = _check_budgets(db, held) or _check_tasks(db, held)
    return Verification(ok=fault is None, head=now, rows=int(now.partition(":")[0]), fault=fault)


def _rows(db: Db, table: chain.Table) -> Iterator[tuple[int, str, chain.Table, list[Any]]]:
    query = f"SELECT seq, hash, {', '.join(table.hashed)} FROM {table.name} WHERE seq > ? ORDER BY seq LIMIT {PAGE}"
    after = -(2**62)
    while page := db.all(query, after):
        for row in page:
            yield row["seq"], row["hash"], table, [row[name] for name in table.hashed]
        after = page[-1]["seq"]


def _check_chain(db: Db, recorded_head: str, earlier_head: str | None) -> Fault | None:
    earlier_seq, _, earlier_hash = (earlier_head or "0:").partition(":")
    last, digest = 0, ""
    for seq, stored, table, values in heapq.merge(_rows(db, LEDGER), _rows(db, AUDIT), key=lambda entry: entry[0]):
        if seq > last + 1:
            return Fault(seq=last + 1, problem=f"Row {last + 1} is missing.")
        if seq <= last:
            return Fault(seq=seq, table=table.name, problem=f"Row {seq} of {table.name} was put in afterwards.")
        last, digest = seq, chain.link(digest, table, seq, values)
        if digest != stored:
            return Fault(seq=seq, table=table.name, problem=f"Row {seq} of {table.name} has been changed.")
        if seq == int(earlier_seq) and digest != earlier_hash:
            problem = f"The chain was rewritten at or before row {seq}: its hash is not that of the earlier head."
            return Fault(seq=seq, table=table.name, problem=problem)
    if last < max(int(earlier_seq), int(recorded_head.partition(":")[0])):
        return Fault(seq=last + 1, problem=f"Row {last + 1} and those after it are missing.")
    if recorded_head != f"{last}:{digest}":
        return Fault(seq=last, table="chain_head", problem=f"The recorded head is not that of the last row, {last}.")
    return None


def _check_rollups(db: Db) -> Fault | None:
    """A day at a time, to bound memory. Empty stretches are checked too, for totals that no row stands behind."""
    months: Totals = {}
    days_to_ms = months_to_ms = -(2**62)
    while (at_ms := _next_row_ms(db, days_to_ms)) is not None:
        day_ms = at_ms - at_ms % DAY_MS
        if months and (month_ms := rollups.month_of(at_ms)[0]) > next(iter(months))[2]:
            if fault := _compare(db, months, ("month",), months_to_ms, month_ms):
                return fault
            months, months_to_ms = {}, month_ms
        totals = rollups.add_up(months, _hours(db, day_ms))
        months = {key: measures for key, measures in totals.items() if key[0] == "month"}
        if fault := _compare(db, totals, ("hour", "day"), days_to_ms, day_ms + DAY_MS):
            return fault
        days_to_ms = day_ms + DAY_MS
    return _compare(db, {}, ("hour", "day"), days_to_ms, 2**62) or _compare(db, months, ("month",), months_to_ms, 2**62)


def _next_row_ms(db: Db, from_ms: int) -> int | None:
    at_ms: int | None = db.all("SELECT MIN(at_ms) AS at_ms FROM ledger WHERE at_ms >= ?", from_ms)[0]["at_ms"]
    return at_ms


def _hours(db: Db, day_ms: int) -> Iterator[tuple[int, tuple[str, ...], tuple[int, ...]]]:
    columns = ", ".join(DIMENSIONS)
    sums = ", ".join(f"CAST(SUM({name}) AS BIGINT) AS {name}" for name in SUMS)
    query = (
        f"SELECT {columns}, {sums}, COUNT(*) AS charges FROM ledger "
        f"WHERE type <> 'outcome' AND at_ms >= ? AND at_ms < ? GROUP BY {columns}"
    )
    for hour_ms in range(day_ms, day_ms + DAY_MS, HOUR_MS):
        for row in db.all(query, hour_ms, hour_ms + HOUR_MS):
            yield hour_ms, _pick(row, DIMENSIONS), _pick(row, MEASURES)


def _compare(db: Db, totals: Totals, grains: tuple[str, ...], start_ms: int, end_ms: int) -> Fault | None:
    query = "SELECT * FROM rollups WHERE grain = ? AND labelled IN (0, 1) AND start_ms >= ? AND start_ms < ?"
    for grain in grains:
        expected = {key: tuple(measures) for key, measures in totals.items() if key[0] == grain}
        rows = db.all(query, grain, start_ms, end_ms)
        keys = (_pick(row, ("grain", "labelled", "start_ms", *DIMENSIONS)) for row in rows)
        wrong = [key for key, row in zip(keys, rows, strict=True) if expected.pop(key, None) != _pick(row, MEASURES)]
        if key := min([*wrong, *expected], key=lambda key: key[2], default=None):
            of = dict(zip(DIMENSIONS, key[3:], strict=True))
            whose = ", ".join(f"{name} {of[name]!r}" for name in ("team", "principal", "model") if of[name])
            problem = f"The total for the {grain} from {clock.to_iso(key[2])} ({whose}) is not the sum of its rows."
            return Fault(table="rollups", problem=problem)
    return None


def _held(db: Db) -> Counter[str]:
    held: Counter[str] = Counter()
    for hold in db.all("SELECT amount, accounts FROM holds"):
        held.update(dict.fromkeys(orjson.loads(hold["accounts"]), hold["amount"]))
    return held


def _check_budgets(db: Db, held: Counter[str]) -> Fault | None:
    """Only the current windows, since a budget may have covered something else in earlier ones."""
    budgets, now = terms.stored(db), clock.now_ms()
    for name, budget in budgets.configs.items():
        spent = {account.member: cost for account, cost in balances.spent_in_ledger(db, budgets, name, now).items()}
        found = {b.member: b for b in balances.of_window(db, name, window(budget.per, budget.timezone, now)[0])}
        for member in sorted(spent.keys() | found.keys()):
            balance = found.get(member, balances.Balance(member))
            on_hold = held[budgets.account(name, member, now).key] if bool(member) == bool(budget.each) else 0
            whose = f"Budget {name!r}" + (f" for {member!r}" if member else "")
            fault = _differs(whose, "spent", balance.spent, spent.get(member, 0))
            if fault := fault or _differs(whose, "held", balance.held, on_hold):
                fault.problem += " Rename the budget to have it counted anew."
                return fault
    return None


def _check_tasks(db: Db, held: Counter[str]) -> Fault | None:
    own = "SELECT task_id AS id, 0 AS spent, cost FROM ledger WHERE task_id <> '' AND type <> 'outcome'"
    shown = "SELECT account, spent, 0 FROM balances WHERE budget IS NULL"
    unequal = (
        f"SELECT id, CAST(SUM(spent) AS BIGINT) AS spent FROM ({own} UNION ALL {shown}) AS sides "
        "GROUP BY id HAVING SUM(spent) <> SUM(cost) ORDER BY id"
    )
    for row in db.all(unequal):
        # A task's balance takes in its descendants.
        family = f"SELECT CAST(SUM(cost) AS BIGINT) AS cost FROM ledger WHERE task_id IN ({tasks.FAMILY})"
        if fault := _differs(f"Task {row['id']}", "spent", row["spent"], db.all(family, row["id"])[0]["cost"] or 0):
            return fault
    rows = db.all("SELECT account, held FROM balances WHERE budget IS NULL AND held <> 0")
    found = {row["account"]: row["held"] for row in rows}
    for task_id in sorted(found.keys() | {key for key in held if not is_budget(key)}):
        if fault := _differs(f"Task {task_id}", "held", found.get(task_id, 0), held[task_id]):
            return fault
    return None


def _differs(whose: str, column: str, shown: int, expected: int) -> Fault | None:
    if shown == expected:
        return None
    problem = f"{whose} shows ${to_usd(shown)} {column}, but its rows add up to ${to_usd(expected)}."
    return Fault(table="balances", problem=problem)


def _pick(row: Row, names: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple([row[name] for name in names])
