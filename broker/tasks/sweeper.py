"""What time alone changes: waits that expire, holds whose holder is gone, and budgets that have room again."""

import asyncio
import logging
from decimal import Decimal

from broker import clock
from broker.executor import Failed
from broker.journal import events, tasks
from broker.journal.tasks import Task
from broker.ledger import balances, holds
from broker.live import Live
from broker.money import to_nano
from broker.scope import Scope
from broker.store import Db, Store
from broker.tasks import endings

log = logging.getLogger(__name__)

INTERVAL_S = 1.0
MOST_PER_SWEEP = 500


async def keep_sweeping(store: Store, live: Live) -> None:
    while True:
        try:
            await balances.ensure_open(store, live.budgets)
            await store.write(_expire, live)
            for task_id in await store.report(_affordable_again, live):
                store.write_behind(tasks.wake, task_id)
        except Exception:
            log.exception("a sweep failed")
        await asyncio.sleep(INTERVAL_S)


def _expire(db: Db, live: Live) -> None:
    now = clock.now_ms()
    holds.abandon(db, expired_by_ms=now)
    for row in db.all("SELECT * FROM tasks WHERE expires_ms <= ? LIMIT ?", now, MOST_PER_SWEEP):
        error = f"The task waited too long for {row['waiting_for']}. Submit it again, or raise max_wait_s."
        endings.end_idle(db, live, row, Failed(error, "expired"))


def _affordable_again(db: Db, live: Live) -> list[str]:
    """The tasks, oldest first, whose next call the money now covers."""
    now, ready = clock.now_ms(), []
    free: dict[str, int] = {}
    for row in db.all("SELECT * FROM tasks WHERE waiting_for = 'budget' ORDER BY id"):
        needed = to_nano(Decimal(events.data_at(db, row["id"], row["waiting_seq"]).get("needed_usd", 0)))
        accounts = Scope.of_task(live, Task.from_row(row)).budgets(now)
        if unseen := [account for account in accounts if account.key not in free]:
            free |= {room.account.key: room.free for room in holds.rooms(db, unseen)}
        if all(free[account.key] >= needed for account in accounts):
            ready.append(row["id"])
            for account in accounts:
                free[account.key] -= needed
    return ready
