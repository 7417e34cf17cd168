"""Submits each schedule's task once for each tick. After downtime, only the latest missed tick is made up for."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from cronsim import CronSim

from broker.config.routes import ScheduleConfig
from broker.errors import BrokerError
from broker.identity import Caller
from broker.journal import tasks
from broker.runtime import RuntimeRef
from broker.schemas.operations import ScheduleView
from broker.store import Db, Store
from broker.tasks.admission import Admission
from broker.util import clock

log = logging.getLogger(__name__)

INTERVAL_S = 1.0


async def keep_ticking(store: Store, runtime_ref: RuntimeRef, admission: Admission) -> None:
    noted: Mapping[str, str] | None = None
    since_ms: Mapping[str, int] = {}
    while True:
        schedules = runtime_ref.current.config.schedules
        timings = {name: f"{schedule.cron} {schedule.timezone.key}" for name, schedule in schedules.items()}
        try:
            # Only when this node's config changes, or nodes that differ during a rollout would keep undoing each other.
            if timings != noted:
                noted, since_ms = timings, await store.write(_note_timings, timings, clock.now_ms())
        except Exception:
            log.exception("the schedules will be tried again")
            schedules = {}
        for name, schedule in schedules.items():
            try:
                await _tick(store, admission, name, schedule, since_ms[name])
            except Exception:
                log.exception("a schedule will be tried again", extra={"schedule": name})
        await asyncio.sleep(INTERVAL_S)


def _note_timings(db: Db, timings: Mapping[str, str], now_ms: int) -> dict[str, int]:
    """Returns when each schedule got its timing. A tick from before that was never missed."""
    for row in db.all("SELECT name, timing FROM schedule_ticks"):
        if (timing := timings.get(row["name"], "")) != row["timing"]:
            since_ms = 0 if row["timing"] is None else now_ms
            db.run("UPDATE schedule_ticks SET timing = ?, timing_ms = ? WHERE name = ?", timing, since_ms, row["name"])
    db.many(
        "INSERT INTO schedule_ticks (name, last_ms, timing) VALUES (?, ?, ?) ON CONFLICT (name) DO NOTHING",
        [(name, now_ms, timing) for name, timing in timings.items()],
    )
    return {row["name"]: row["timing_ms"] for row in db.all("SELECT name, timing_ms FROM schedule_ticks")}


async def _tick(store: Store, admission: Admission, name: str, schedule: ScheduleConfig, since_ms: int) -> None:
    now_ms = clock.now_ms()
    [row] = await store.read(lambda db: db.all("SELECT last_ms FROM schedule_ticks WHERE name = ?", name))
    due_ms = _nearest(schedule, now_ms + 1000, backward=True)
    if due_ms is None or not max(row["last_ms"], since_ms) < due_ms <= now_ms:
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
        "UPDATE schedule_ticks SET last_ms = ?, task_id = ?, error = ? WHERE name = ? AND last_ms < ?",
        *(tick_ms, task_id, error, name, tick_ms),
    )


def _nearest(schedule: ScheduleConfig, at_ms: int, *, backward: bool = False) -> int | None:
    tick = next(CronSim(schedule.cron, clock.to_datetime(at_ms).astimezone(schedule.timezone), backward), None)
    return clock.to_ms(tick) if tick else None


def listing(db: Db, runtime_ref: RuntimeRef) -> list[ScheduleView]:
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
            **_last_result(db, ticked.get(name, {})),
        )
        for name, schedule in runtime_ref.current.config.schedules.items()
    ]


def _last_result(db: Db, tick: Mapping[str, Any]) -> dict[str, Any]:
    if (task := tasks.find(db, tick.get("task_id") or "")) is None:
        return {"last_status": "refused" if tick.get("error") else None, "last_error": tick.get("error")}
    ended = tasks.result(db, task) if task["status"] == "failed" else None
    return {"last_status": task["status"], "last_error": ended and (ended.error or ended.stop_reason)}
