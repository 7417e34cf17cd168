"""Submits each schedule's task once for each tick. After downtime, only the latest missed tick is made up for."""

import asyncio
import logging

from cronsim import CronSim

from broker.config.routes import ScheduleConfig
from broker.errors import BrokerError
from broker.identity import Caller
from broker.live import Live
from broker.schemas.operations import ScheduleView
from broker.store import Db, Store
from broker.tasks.admission import Admission
from broker.util import clock

log = logging.getLogger(__name__)

INTERVAL_S = 1.0


async def keep_ticking(store: Store, live: Live, admission: Admission) -> None:
    while True:
        for name, schedule in live.config.schedules.items():
            try:
                await _tick(store, admission, name, schedule)
            except Exception:
                log.exception("a schedule will be tried again", extra={"schedule": name})
        await asyncio.sleep(INTERVAL_S)


async def _tick(store: Store, admission: Admission, name: str, schedule: ScheduleConfig) -> None:
    now_ms = clock.now_ms()
    row = await store.read(lambda db: db.one("SELECT last_ms FROM schedule_ticks WHERE name = ?", name))
    if row is None:
        await store.write(_advance, name, now_ms, None, None)
        return
    due_ms = _nearest(schedule, now_ms + 1000, backward=True)
    if due_ms is None or not row["last_ms"] < due_ms <= now_ms:
        return
    task_id = error = None
    try:
        # The key makes one task of a tick, through a crash and however many nodes see it.
        key = f"schedule/{name}/{due_ms}"
        task_id = await admission.submit(Caller(schedule.principal), schedule.task, idempotency_key=key)
    except BrokerError as refusal:
        if refusal.retry_after_s is not None:
            return
        error = refusal.detail
        log.error("a scheduled task was refused", extra={"schedule": name, "error": error})
    await store.write(_advance, name, due_ms, task_id, error)


def _advance(db: Db, name: str, tick_ms: int, task_id: str | None, error: str | None) -> None:
    db.run(
        "INSERT INTO schedule_ticks (name, last_ms, task_id, error) VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE "
        "SET last_ms = excluded.last_ms, task_id = excluded.task_id, error = excluded.error "
        "WHERE schedule_ticks.last_ms < excluded.last_ms",
        *(name, tick_ms, task_id, error),
    )


def _nearest(schedule: ScheduleConfig, at_ms: int, *, backward: bool = False) -> int | None:
    tick = next(CronSim(schedule.cron, clock.to_datetime(at_ms).astimezone(schedule.timezone), backward), None)
    return clock.to_ms(tick) if tick else None


def listing(db: Db, live: Live) -> list[ScheduleView]:
    ticked = {
        row["name"]: dict(row) for row in db.all("SELECT * FROM schedule_ticks WHERE COALESCE(task_id, error) <> ''")
    }
    return [
        ScheduleView(
            name=name,
            cron=schedule.cron,
            timezone=schedule.timezone.key,
            principal=schedule.principal,
            kind=schedule.task.kind,
            next_at=clock.to_iso(next_ms) if (next_ms := _nearest(schedule, clock.now_ms())) else None,
            last_at=clock.to_iso(ticked[name]["last_ms"]) if name in ticked else None,
            last_task_id=ticked.get(name, {}).get("task_id"),
            last_error=ticked.get(name, {}).get("error"),
        )
        for name, schedule in live.config.schedules.items()
    ]
