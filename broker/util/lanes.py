"""Shares threads and turns between lanes, so that one team's long or many jobs make only that team wait.

A request enters its lane when its caller is known, and a task when it runs. The broker's own chores share one.
"""

import asyncio
import os
import threading
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

P = ParamSpec("P")
T = TypeVar("T")
Job = tuple[Future[Any], Callable[[], Any]]

# As many as asyncio would have for everyone.
THREADS_PER_LANE = min(32, (os.cpu_count() or 1) + 4)
LANES_AT_FULL_SHARE = 4
LONG_S = 0.005
MAX_REST_S = 0.1

_current = ContextVar("lane", default="")


def enter(lane: str) -> None:
    """For the rest of this asyncio task, and for those that it starts."""
    _current.set(lane)


class FairPool(ThreadPoolExecutor):
    """Threads of which no lane gets more than its share. Lanes that have more jobs take turns."""

    def __init__(self, share: int = THREADS_PER_LANE, name: str = "work") -> None:
        super().__init__(share * LANES_AT_FULL_SHARE, name)
        self._share, self._counting = share, threading.Lock()
        self._started = Counter[str]()
        self._waiting: dict[str, deque[Job]] = {}

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        lane, job = _current.get(), (Future[T](), partial(work, *args, **kwargs))
        with self._counting:
            if self._started[lane] >= self._share:
                self._waiting.setdefault(lane, deque()).append(job)
                return job[0]
            self._started[lane] += 1
        super().submit(self._run, lane, job)
        return job[0]

    def _run(self, lane: str, job: Job) -> None:
        future, work = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        while following := self._next_job(lane):
            try:
                # At the back of the pool's queue, behind the other lanes.
                super().submit(self._run, lane, following)
                return
            except RuntimeError:  # The pool has been shut down.
                following[0].cancel()

    def _next_job(self, lane: str) -> Job | None:
        """Gives the lane's thread back if there is none."""
        with self._counting:
            if waiting := self._waiting.get(lane):
                return waiting.popleft()
            self._waiting.pop(lane, None)
            self._started[lane] -= 1
            if not self._started[lane]:
                del self._started[lane]
            return None


class Turns:
    """How many of one kind of thing each lane may have under way. Use it as `async with turns.of_lane():`."""

    def __init__(self, share: int) -> None:
        self._share = share
        self._in_use = WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore]()

    def of_lane(self) -> asyncio.Semaphore:
        return self._in_use.setdefault((asyncio.get_running_loop(), _current.get()), asyncio.Semaphore(self._share))


class Pace:
    """For work that keeps the interpreter busy: a lane does one piece at a time, and rests after a long one.

    The event loop cannot interrupt a call such as parsing 20 MB, so it needs the gaps between them.
    """

    def __init__(self) -> None:
        self._turns = Turns(1)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await (turns := self._turns.of_lane()).acquire()
        started = time.monotonic()
        try:
            yield
        finally:
            if (taken_s := time.monotonic() - started) > LONG_S:
                asyncio.get_running_loop().call_later(min(taken_s, MAX_REST_S), turns.release)
            else:
                turns.release()


_long_jobs = Pace()


async def run_long(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """On a thread, at the lane's pace."""
    async with _long_jobs.turn():
        return await asyncio.to_thread(work, *args, **kwargs)
