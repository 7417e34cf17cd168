"""The official SDKs retry a POST with no idempotency key, but they number their tries in a header.

So a task gets a key of the broker's making: the request's hash, the time, and the number of the last try that had the
task. A retry takes over such a task by raising that number, and a delivered reply takes the key away.
"""

import hashlib
import os
import re
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import Request

from broker.api.context import RequestContext
from broker.api.http import idempotency_key
from broker.errors import BrokerError
from broker.journal import tasks
from broker.schemas.tasks import TaskRequest
from broker.store import Db, Row
from broker.util import clock
from broker.util.jsontext import encode

# The SDK's own timeout, and its longest pause between tries.
TRY_S, PAUSE_S = 600, 120
PASSING = (429, 503)
TRY_MARK = "t"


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
    if key := idempotency_key(headers):
        return await services.admission.submit(caller, request, idempotency_key=key, trace_headers=headers)
    prefix = "openai" + hashlib.sha256(encode(request.model_dump(mode="json"))).hexdigest()[:32]
    number, timeout_s = taken(context), _timeout_s(context)
    key = f"{prefix}{clock.now_ms():013x}{os.urandom(6).hex()}{TRY_MARK}{number}"
    context.request.state.this_try = this = Try(context.request, prefix, key, time.monotonic() + timeout_s)
    _open.setdefault(prefix, set()).add(this)
    if number:
        twins = {other.key for other in list(_open[prefix]) if await other.is_awaited()}
        if joined := await services.store.write(_take_over, caller.principal, prefix, number, timeout_s, twins):
            this.task_id, this.key = joined
            return this.task_id
    try:
        this.task_id = await services.admission.submit(caller, request, idempotency_key=key, trace_headers=headers)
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


def _take_over(
    db: Db, principal: str, prefix: str, number: int, timeout_s: float, twins: Collection[str]
) -> tuple[str, str] | None:
    """Returns the task and its new key. `twins` are the keys of tasks whose callers still wait for them."""
    for row in _unanswered(db, principal, prefix, number, timeout_s):
        if row["idempotency_key"] not in twins:
            key = f"{row['idempotency_key'].partition(TRY_MARK)[0]}{TRY_MARK}{number}"
            tasks.set_idempotency_key(db, row["id"], key)
            return row["id"], key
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
