"""What time alone changes: waits that expire, holds whose holder is gone, and budgets that have room again."""

import asyncio
import logging
from decimal import Decimal

from broker.executor import Failed
from broker.journal import events, tasks
from broker.journal.tasks import Task
from broker.ledger import balances, holds
from broker.ledger.budgets import MINUTE_MS, Account
from broker.live import Live
from broker.scope import CallScope
from broker.store import Db, Store
from broker.tasks import endings
from broker.util import clock
from broker.util.money import to_nano

log = logging.getLogger(__name__)

INTERVAL_S = 1.0
MAX_PER_SWEEP = 500


async def keep_sweeping(store: Store, live: Live) -> None:
    waiters = _BudgetWaiters(live)
    while True:
        try:
            await balances.ensure_open(store, live.budgets)
            await store.write(_expire, live)
            for task_id in await store.report(waiters.affordable_again):
                store.write_behind(tasks.wake, task_id)
        except Exception:
            log.exception("a sweep failed")
        await asyncio.sleep(INTERVAL_S)


def _expire(db: Db, live: Live) -> None:
    now = clock.now_ms()
    holds.abandon(db, expired_by_ms=now)
    for row in db.all("SELECT * FROM tasks WHERE expires_ms <= ? LIMIT ?", now, MAX_PER_SWEEP):
        error = f"The task waited too long for {row['waiting_for']}. Submit it again, or raise max_wait_s."
        endings.end_idle(db, live, row, Failed(error, "expired"))


class _BudgetWaiters:
    """Going through them all takes long, so it is put off while every account that held one back is still short."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._seen: tuple[object, ...] = ()
        self._lacking: dict[Account, int] = {}
        """The least that each account must have free for a task to go on."""

    def affordable_again(self, db: Db) -> list[str]:
        """The tasks, oldest first, whose next call the money now covers."""
        now = clock.now_ms()
        [waiting] = db.all("SELECT COUNT(*) AS n, MAX(id) AS last FROM tasks WHERE waiting_for = 'budget'")
        # Windows turn on the minute.
        seen = self._live.budgets, now // MINUTE_MS, waiting["n"], waiting["last"]
        rooms = (room for account in self._lacking for room in holds.rooms(db, [account]))
        if seen == self._seen and all(room.free < self._lacking[room.account] for room in rooms):
            return []
        self._seen = ()
        ready = self._go_through(db, now)
        self._seen = () if ready else seen
        return ready

    def _go_through(self, db: Db, now_ms: int) -> list[str]:
        ready, self._lacking = [], {}
        free: dict[Account, int] = {}
        for page in db.scan("SELECT * FROM tasks WHERE waiting_for = 'budget' ORDER BY id", MAX_PER_SWEEP):
            for row in page:
                needed = to_nano(Decimal(events.data_at(db, row["id"], row["waiting_seq"]).get("needed_usd", 0)))
                accounts = CallScope.of_task(self._live, Task.from_row(row)).budgets(now_ms)
                if unseen := [account for account in accounts if account not in free]:
                    free |= {room.account: room.free for room in holds.rooms(db, unseen)}
                if short := next((account for account in accounts if free[account] < needed), None):
                    self._lacking[short] = min(needed, self._lacking.get(short, needed))
                else:
                    ready.append(row["id"])
                    for account in accounts:
                        free[account] -= needed
        return ready
