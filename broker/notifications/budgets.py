"""Tells each target once when a budget passes one of its thresholds, and when it stops work."""

import asyncio
import logging
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from broker.executor import Json
from broker.journal import outbox
from broker.ledger import stops
from broker.ledger.budgets import window
from broker.ledger.holds import SPENT
from broker.runtime import RuntimeRef
from broker.scope import CallScope
from broker.store import Db, Store
from broker.util import clock
from broker.util.money import to_nano, to_usd

log = logging.getLogger(__name__)

PAUSE_S = 1.0
# A notice can be lost, and a reload can lower a limit.
RECHECK_S = 30.0
STOPPED = 101
"""Ranks the alert that a budget has stopped work above every threshold."""


class Alert(NamedTuple):
    account: str
    target: str
    allowed: int
    percent: int
    data: Json


async def keep_watching(store: Store, runtime_ref: RuntimeRef) -> None:
    spent = asyncio.Event()
    store.subscribe(SPENT, lambda account: spent.set())
    idle_s = RECHECK_S
    while True:
        await asyncio.sleep(PAUSE_S)
        idle_s += PAUSE_S
        if runtime_ref.current.config.notifications and (spent.is_set() or idle_s >= RECHECK_S):
            spent.clear()
            idle_s = 0
            try:
                for alert in await store.report(lambda db: [*_stopped(db, runtime_ref), *_crossed(db, runtime_ref)]):
                    store.write_behind(_raise, alert)
            except Exception:
                log.exception("budgets could not be checked")


def _crossed(db: Db, runtime_ref: RuntimeRef) -> Iterator[Alert]:
    config, now = runtime_ref.current.config, clock.now_ms()
    targets = {name: t.budget_percents for name, t in config.notifications.items() if "budget.threshold" in t.topics}
    for name, budget in config.budgets.items():
        limit, (start_ms, _) = to_nano(budget.limit_usd), window(budget.per, budget.timezone, now)
        for target, percents in targets.items():
            for row in db.all(
                "SELECT balances.*, told.allowed, told.percent FROM balances "
                "LEFT JOIN budget_alerts told ON told.account = balances.account AND told.target = ? "
                "WHERE budget = ? AND window_ms = ? AND spent >= ? AND spent > 0",
                *(target, name, start_ms, limit * min(percents) // 100),
            ):
                allowed = limit + row["topped_up"]
                percent = max((p for p in percents if row["spent"] * 100 >= allowed * p), default=0)
                if percent > (row["percent"] if row["allowed"] == allowed else 0):
                    data = {"budget": name, "member": row["member"] or None, "percent": percent}
                    data |= {"spent_usd": to_usd(row["spent"]), "limit_usd": to_usd(allowed)}
                    yield Alert(row["account"], target, allowed, percent, data)


def _stopped(db: Db, runtime_ref: RuntimeRef) -> Iterator[Alert]:
    runtime, now = runtime_ref.current, clock.now_ms()
    targets = [name for name, target in runtime.config.notifications.items() if "budget.threshold" in target.topics]
    waiting = cache(lambda: stops.waiting(db, lambda task: CallScope.of_task(runtime_ref, task).budgets(now)))
    for name in runtime.budgets.configs if targets else ():
        shared = runtime.budgets.account(name, "", now)
        for member, cost in stops.refused(db, name, shared.window_ms, shared.limit).items():
            key = runtime.budgets.account(name, member, now).key
            balance = db.one("SELECT spent, topped_up FROM balances WHERE account = ?", key)
            spent, allowed = (balance["spent"], shared.limit + balance["topped_up"]) if balance else (0, shared.limit)
            sql = "SELECT target FROM budget_alerts WHERE account = ? AND allowed = ? AND percent = ?"
            for target in set(targets) - {row["target"] for row in db.all(sql, key, allowed, STOPPED)}:
                waiters = waiting().get((name, member), [])
                data = {"budget": name, "member": member or None, "percent": 100, "waiting_tasks": len(waiters)}
                data |= {"spent_usd": to_usd(spent), "limit_usd": to_usd(allowed)}
                data["needed_usd"] = to_usd(stops.missing(allowed - spent, cost, waiters))
                yield Alert(key, target, allowed, STOPPED, data)


def _raise(db: Db, alert: Alert) -> None:
    if db.run(
        "INSERT INTO budget_alerts (account, target, allowed, percent) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (account, target) DO UPDATE SET allowed = excluded.allowed, percent = excluded.percent "
        "WHERE budget_alerts.allowed <> excluded.allowed OR budget_alerts.percent < excluded.percent",
        *alert[:4],
    ):
        outbox.add(db, alert.target, "budget.threshold", alert.data)
