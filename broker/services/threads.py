"""What protocols with conversations need to know of tasks, beyond `Tasks`.

An API that has to find a task again by something other than its id puts that in the task's idempotency key. Such keys
have only lower-case letters and digits, which every database collation sorts alike.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from broker.identity import Caller
from broker.journal import events, search
from broker.journal.events import EventType
from broker.schemas.tasks import ENDED, MAX_WAIT_S, EventView, TaskQuery, TaskView
from broker.services import Services
from broker.services.tasks import message_with
from broker.store import Db, Row, Where, marks

CHILDREN_POLL_S = 0.25
MAX_COUNTED = 1000
TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens")


def is_held_up(task: TaskView) -> bool:
    """It goes on only once someone acts."""
    return task.waiting_for not in (None, "tasks")


async def settled(services: Services, caller: Caller, task_id: str, wait_s: float = float("inf")) -> TaskView:
    """Waits until the task has ended or is held up."""
    deadline = time.monotonic() + wait_s
    while True:
        task = await services.tasks.get(caller, task_id, min(deadline - time.monotonic(), MAX_WAIT_S))
        if task.ended_at or is_held_up(task) or time.monotonic() >= deadline:
            return task
        if task.waiting_for:
            await asyncio.sleep(CHILDREN_POLL_S)


async def until_settled(services: Services, caller: Caller, task_id: str, after: int = 1) -> AsyncIterator[EventView]:
    """The events after the submission, until the task has ended or is held up."""
    async with aclosing(services.tasks.follow(caller, task_id, after)) as following:
        async for event in following:
            yield event
            is_wait = event.type == EventType.TASK_WAITING and event.data["waiting_for"] != "tasks"
            if is_wait and (await services.tasks.readable(caller, task_id))["waiting_seq"] == event.seq:
                return
    await services.authority.confirm(caller)


async def newest_keyed(services: Services, caller: Caller, first_key: str, last_key: str) -> str | None:
    """The caller's newest task whose idempotency key is in this range."""
    sql = "SELECT MAX(id || '') AS id FROM tasks WHERE principal = ? AND idempotency_key BETWEEN ? AND ?"
    [row] = await services.store.read(lambda db: db.all(sql, caller.principal, first_key, last_key))
    return row["id"] or None


async def was_told(services: Services, caller: Caller, task_id: str, key: str) -> bool:
    await services.tasks.readable(caller, task_id)
    return await services.store.read(message_with, caller, task_id, key) is not None


async def was_last_told(services: Services, caller: Caller, task_id: str, text: str) -> bool:
    await services.tasks.readable(caller, task_id)
    last = await services.store.read(events.latest, task_id, 0, EventType.TASK_MESSAGE)
    return last is not None and last.data["text"] == text


async def tokens(services: Services, task: TaskView) -> Row:
    sums = ", ".join(f"CAST(COALESCE(SUM({name}), 0) AS BIGINT) AS {name}" for name in TOKENS)
    [row] = await services.store.read(lambda db: db.all(f"SELECT {sums} FROM ledger WHERE task_id = ?", task.id))
    return row


@dataclass
class Wanted:
    context: tuple[str, str, str] | None = None
    """A task's id, and a range of the caller's idempotency keys."""
    states: Sequence[str] = ()
    """Statuses, with what a task waits for in place of `waiting`."""
    changed_ms: int | None = None
    """It has not ended, or ended at this time or later."""


async def listing(
    services: Services, caller: Caller, wanted: Wanted, before: str | None, limit: int
) -> tuple[list[str], int]:
    """The ids of a page of the tasks that the caller may read, newest first, and their number up to MAX_COUNTED."""
    newest = partial(_newest, await services.authority.visible_parts(caller, "tasks"), caller.principal, wanted)
    return await services.store.report(lambda db: (newest(db, before, limit), len(newest(db, None, MAX_COUNTED))))


def _newest(
    visible: Sequence[search.Part], principal: str, wanted: Wanted, db: Db, before: str | None, limit: int
) -> list[str]:
    """Each filter but an ended state has an index that leaves few tasks, and the `||` keeps the planner on it."""
    where, states = Where(), wanted.states
    live = "SELECT id FROM tasks WHERE status IN ('queued', 'running', 'waiting')"
    if wanted.context:
        keyed = "SELECT id FROM tasks WHERE principal = ? AND idempotency_key BETWEEN ? AND ?"
        where.add(f"id IN (SELECT ? UNION ALL {keyed})", wanted.context[0], principal, *wanted.context[1:])
    elif states and states[0] not in ENDED:
        where.add(f"id IN ({live})")
    elif wanted.changed_ms is not None:
        ended = "SELECT id FROM tasks WHERE erased IN (0, 1, 2) AND ended_ms >= ?"
        where.add(f"id IN ({live} UNION ALL {ended})", wanted.changed_ms)
    else:
        query = TaskQuery.model_validate({"status": next(iter(states), None), "cursor": before, "limit": limit})
        return search.page(db, visible, query)[0]
    if states:
        where.add(f"COALESCE(waiting_for, status) IN ({marks(states)})", *states)
    either = " OR ".join(f"{column} || '' IN ({marks(values)})" for column, values in visible)
    where.add(either, *(value for _, values in visible for value in values))
    where.add("COALESCE(ended_ms, ?) >= ?", wanted.changed_ms, wanted.changed_ms).add("id < ?", before)
    rows = db.all(f"SELECT id FROM tasks WHERE {where} ORDER BY id DESC LIMIT ?", *where.params, limit)
    return [row["id"] for row in rows]
