"""The official SDKs retry a POST with no idempotency key, but they number their tries in a header.

So a task gets a key of the broker's making: the request's hash, the time, and the number of the last try that had the
task. A retry takes over such a task by raising that number, and a delivered reply takes the key away.
"""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request

from broker.api.context import RequestContext
from broker.api.http import idempotency_key
from broker.errors import BrokerError
from broker.journal import archives, tasks
from broker.schemas.tasks import TaskRequest
from broker.store import Db, Row, Store
from broker.util import clock
from broker.util.jsontext import encode

# The SDK's own timeout, and its longest pause between tries.
TRY_S, PAUSE_S = 600, 120
PASSING = (429, 503)
TRY_MARK = "t"
# Topics of notices: a node asks whose callers still wait, and the others answer with the keys.
ASKING, AWAITED = "try_asking", "try_awaited"
ANSWER_TIMEOUT_S = 1.0


@dataclass(eq=False, slots=True)
class Try:
    """One request that has a task, or is about to, and has not been answered yet."""

    request: Request
    prefix: str
    key: str
    deadline: float
    task_id: str | None = None

    async def is_awaited(self) -> bool:
        """A proxy may keep the connection open after the client's timeout has passed."""
        return time.monotonic() < self.deadline and not await self.request.is_disconnected()


# By prefix. They are kept in memory, so that after a crash none is left.
_open: dict[str, set[Try]] = {}


def taken(context: RequestContext) -> int:
    count = context.request.headers.get("x-stainless-retry-count", "")
    return int(count) if count.isdecimal() and len(count) < 5 else 0


async def submit_once(context: RequestContext, request: TaskRequest) -> str:
    """Call it inside `replying`."""
    services, caller, headers = context.services, context.caller, context.request.headers
    submit = partial(services.admission.submit, caller, request, trace_headers=headers, upload=context.upload)
    if key := idempotency_key(headers):
        return await submit(idempotency_key=key)
    digest = partial(archives.digest, encode(request.model_dump(mode="json")), context.upload)
    prefix = "openai" + (await asyncio.to_thread(digest) if context.large_body else digest())[:32]
    number, timeout_s = taken(context), _timeout_s(context)
    key = f"{prefix}{clock.now_ms():013x}{os.urandom(6).hex()}{TRY_MARK}{number}"
    context.request.state.this_try = this = Try(context.request, prefix, key, time.monotonic() + timeout_s)
    _open.setdefault(prefix, set()).add(this)
    if number:
        rows = await services.store.write(_unanswered, caller.principal, prefix, number, timeout_s)
        keys = [row["idempotency_key"] for row in rows]
        twins = await _awaited_here(prefix)
        if services.store.is_shared and (unclear := set(keys) - twins):
            twins |= await _awaited_elsewhere(services.store, prefix, unclear)
        free = [key for key in keys if key not in twins]
        if free and (joined := await services.store.write(_take_over, caller.principal, free, number)):
            this.task_id, this.key = joined
            return this.task_id
    try:
        this.task_id = await submit(idempotency_key=key)
    except BrokerError as error:
        if error.status in PASSING:
            joinable = await services.store.read(_unanswered, caller.principal, prefix, number + 1, timeout_s)
            context.request.state.may_retry = not joinable
        raise
    return this.task_id


@asynccontextmanager
async def replying(context: RequestContext) -> AsyncIterator[None]:
    """Unless the block raises, the reply is about to be sent. The SDKs never retry a stream that has begun."""
    is_delivered = False
    try:
        yield
        is_delivered = True
    finally:
        if this := getattr(context.request.state, "this_try", None):
            if is_delivered and this.task_id and await this.is_awaited():
                context.services.store.write_behind(tasks.set_idempotency_key, this.task_id, None)
            _open[this.prefix].remove(this)
            if not _open[this.prefix]:
                del _open[this.prefix]


def answer_other_nodes(store: Store) -> None:
    """Only the node that holds a request's connection knows whether its caller is still there."""
    answering: set[asyncio.Task[None]] = set()

    async def answer(prefix: str) -> None:
        for key in await _awaited_here(prefix):
            store.write_behind(Db.announce, AWAITED, key)

    def on_asked(prefix: str) -> None:
        if prefix in _open:
            answering.add(started := asyncio.create_task(answer(prefix)))
            started.add_done_callback(answering.discard)

    store.subscribe(ASKING, on_asked)


async def _awaited_here(prefix: str) -> set[str]:
    return {each.key for each in list(_open.get(prefix, ())) if await each.is_awaited()}


async def _awaited_elsewhere(store: Store, prefix: str, keys: Collection[str]) -> set[str]:
    """A node that has died gives no answer, so its callers' retries find their tasks."""
    with ExitStack() as stack:
        answers = {key: stack.enter_context(store.watch(AWAITED, key)) for key in keys}
        await store.write(Db.announce, ASKING, prefix)
        await asyncio.sleep(ANSWER_TIMEOUT_S)
        return {key for key, answer in answers.items() if answer.is_set()}


def _take_over(db: Db, principal: str, keys: Sequence[str], number: int) -> tuple[str, str] | None:
    """Returns the first task that still has one of these keys, and its new key."""
    for key in keys:
        if row := tasks.by_idempotency_key(db, principal, key):
            raised = f"{key.partition(TRY_MARK)[0]}{TRY_MARK}{number}"
            tasks.set_idempotency_key(db, row["id"], raised)
            return row["id"], raised
    return None


def _unanswered(db: Db, principal: str, prefix: str, number: int, timeout_s: float) -> list[Row]:
    """The tasks that could be from the tries before the one with this number, the likeliest first."""
    since_ms = max(clock.now_ms() - int(number * (timeout_s + PAUSE_S) * 1000), 0)
    rows = tasks.keyed_between(db, principal, f"{prefix}{since_ms:013x}", f"{prefix}g")

    def last_try(row: Row) -> int:
        return int(row["idempotency_key"].partition(TRY_MARK)[2] or 0)

    earlier = (row for row in rows if last_try(row) < number)
    return sorted(earlier, key=lambda row: (last_try(row), row["id"]), reverse=True)


def _timeout_s(context: RequestContext) -> float:
    headers = context.request.headers
    given = headers.get("x-stainless-read-timeout", headers.get("x-stainless-timeout", ""))
    return float(given) if re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", given) else TRY_S
