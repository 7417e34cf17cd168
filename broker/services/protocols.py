"""What protocols with conversations need to know of tasks, beyond `Tasks`.

An API that has to find a task again by something other than its id puts that in the task's idempotency key. Such keys
have only lower-case letters and digits, which every database collation sorts alike.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from broker.events import TaskMessage, TaskWaiting
from broker.executor import UNATTENDED_WAITS
from broker.identity import Caller
from broker.journal import events, search, tasks
from broker.schemas.tasks import MAX_WAIT_S, EventView, TaskView
from broker.services import Services
from broker.services.tasks import message_with
from broker.store import Db, Row

CHILDREN_POLL_S = 0.25
MAX_COUNTED = 1000
TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens")


def is_held_up(task: TaskView) -> bool:
    """It goes on only once someone acts."""
    return task.waiting_for not in (None, *UNATTENDED_WAITS)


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
            is_wait = (
                isinstance(happened := event.parsed(), TaskWaiting) and happened.waiting_for not in UNATTENDED_WAITS
            )
            if is_wait and (await services.tasks.readable(caller, task_id))["waiting_seq"] == event.seq:
                return
    await services.authority.confirm(caller)


async def newest_keyed(services: Services, caller: Caller, first_key: str, last_key: str) -> str | None:
    """The caller's newest task whose idempotency key is in this range."""
    return await services.store.read(search.newest_keyed, caller.principal, first_key, last_key)


async def was_told(services: Services, caller: Caller, task_id: str, key: str) -> bool:
    await services.tasks.readable(caller, task_id)
    return await services.store.read(message_with, caller, task_id, key) is not None


async def was_last_told(services: Services, caller: Caller, task_id: str, text: str) -> bool:
    await services.tasks.readable(caller, task_id)
    last = await services.store.read(lambda db: events.latest(db, task_id, 0, TaskMessage))
    return last is not None and last.text == text


async def tokens(services: Services, task: TaskView) -> Row:
    sums = ", ".join(f"CAST(COALESCE(SUM({name}), 0) AS BIGINT) AS {name}" for name in TOKENS)
    [row] = await services.store.read(
        lambda db: db.all(f"SELECT {sums} FROM ledger WHERE task_id IN ({tasks.FAMILY})", task.id)
    )
    return row


async def listing(
    services: Services, caller: Caller, wanted: search.Wanted, before: str | None, limit: int
) -> tuple[list[str], int]:
    """The ids of a page of the tasks that the caller may read, newest first, and their number up to MAX_COUNTED."""
    visible = await services.authority.visible_parts(caller, "tasks")

    def read(db: Db) -> tuple[list[str], int]:
        newest = partial(search.listing, db, visible, caller.principal, wanted)
        return newest(before, limit), len(newest(None, MAX_COUNTED))

    return await services.store.report(read)
