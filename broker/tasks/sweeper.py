"""What time alone changes: waits that end or expire, holds whose holder is gone, and budgets that have room again."""

import asyncio
import logging

from broker.executor import Failed
from broker.journal import tasks, workload
from broker.ledger import balances, holds, terms
from broker.ledger.budgets import FOREVER_MS, MINUTE_MS, Account, Budgets
from broker.runtime import RuntimeRef
from broker.scope import CallScope
from broker.store import Db, Store
from broker.tasks import endings
from broker.util import clock

log = logging.getLogger(__name__)

INTERVAL_S = 1.0
MAX_PER_SWEEP = 500


async def keep_sweeping(store: Store, runtime_ref: RuntimeRef) -> None:
    waiters = _BudgetWaiters(runtime_ref)
    while True:
        try:
            await balances.ensure_open(store, runtime_ref.current.budgets)
            if store.is_shared:
                store.write_behind(balances.open_all, runtime_ref.current.budgets, is_shared=True, is_renewal=True)
            await _expire(store, runtime_ref)
            for task_id in await store.report(waiters.affordable_again):
                store.write_behind(tasks.wake, task_id)
        except Exception:
            log.exception("a sweep failed")
        await asyncio.sleep(INTERVAL_S)


async def _expire(store: Store, runtime_ref: RuntimeRef) -> None:
    """Each task in a unit of its own, so that one which cannot be ended does not keep the others waiting."""
    now = clock.now_ms()

    def end(db: Db, task_id: str) -> None:
        if (row := tasks.find(db, task_id)) and (row["expires_ms"] or FOREVER_MS) <= now:
            if row["waiting_for"] in endings.TIMED_WAITS:
                tasks.wake(db, task_id)
                return
            error = f"The task waited too long for {row['waiting_for']}. Submit it again, or raise max_wait_s."
            endings.end_idle(db, store, runtime_ref, task_id, Failed(error, "expired"))

    await store.write(holds.abandon, expired_by_ms=now)
    for task_id in await store.read(workload.expired, now, MAX_PER_SWEEP):
        store.write_behind(end, task_id)


class _BudgetWaiters:
    """Going through them all takes long, so it is put off while every account that held one back is still short."""

    def __init__(self, runtime_ref: RuntimeRef) -> None:
        self._runtime_ref = runtime_ref
        self._seen: tuple[object, ...] = ()
        self._lacking: dict[Account, int] = {}
        """The least that each account must have free for a task to go on."""

    def affordable_again(self, db: Db) -> list[str]:
        """The tasks, oldest first, whose next call the money now covers."""
        now = clock.now_ms()
        stored = terms.stored(db)
        # Windows turn on the minute.
        seen = self._runtime_ref.current.budgets, stored, now // MINUTE_MS, workload.budget_waiters_mark(db)
        rooms = (room for account in self._lacking for room in holds.rooms(db, [account]))
        if seen == self._seen and all(room.free < self._lacking[room.account] for room in rooms):
            return []
        self._seen = ()
        ready = self._go_through(db, stored, now)
        self._seen = () if ready else seen
        return ready

    def _go_through(self, db: Db, stored: Budgets, now_ms: int) -> list[str]:
        ready, self._lacking = [], {}
        free: dict[Account, int] = {}
        for row in workload.budget_waiters(db, MAX_PER_SWEEP):
            needed = workload.money_needed(db, row)
            scope = CallScope.of_task(self._runtime_ref, tasks.from_row(row))
            accounts = terms.corrected(scope.budgets(now_ms), stored, scope.row("model", "estimated"))
            if unseen := [account for account in accounts if account not in free]:
                free |= {room.account: room.free for room in holds.rooms(db, unseen)}
            if short := next((account for account in accounts if free[account] < needed), None):
                self._lacking[short] = min(needed, self._lacking.get(short, needed))
            else:
                ready.append(row["id"])
                for account in accounts:
                    free[account] -= needed
        return ready
