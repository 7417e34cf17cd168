"""A call to an MCP agent, on an asyncio task of its own, so that it can outlive a run.

An agent of a revision before 2026-07-28 asks inside the open call. To begin that call again would repeat what the agent
has done, so this node holds it while the task waits.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from broker.executor import Json, Result, Run, TaskEnded

MAX_HELD = 100
LOOK_INTERVAL_S = 1

_held: dict[str, "OpenCall"] = {}


class OpenCall:
    def __init__(self, run: Run, saved: Json, work: Callable[["OpenCall"], Coroutine[Any, Any, Result]]) -> None:
        self.run, self.saved = run, saved
        self.is_parked = False
        self.position: int = saved["round_start"]
        """How many of the saved answers the agent has had."""
        self._one_at_a_time = asyncio.Lock()
        self._answered = asyncio.Event()
        self._asked: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._watcher: asyncio.Task[None] | None = None
        self._work = asyncio.create_task(work(self))

    @classmethod
    def resume(cls, run: Run, saved: Json) -> "OpenCall | None":
        """The call that this node has held for the task, now with its answer."""
        call = _held.pop(run.task.id, None)
        if call is None or call._work.done():
            return None
        call.run, call.saved, call.is_parked = run, saved, False
        call._asked = asyncio.get_running_loop().create_future()
        call._answered.set()
        return call

    async def answer_to(self, question: Json) -> Json:
        """A call that is begun again gets the earlier answers, as long as it asks the same in the same order."""
        async with self._one_at_a_time:
            given = self.saved["given"]
            if self.position >= len(given) or given[self.position]["question"] != question:
                self.saved |= {"given": given[: self.position], "pending": question}
                self._answered.clear()
                self._asked.set_result(None)
                await self._answered.wait()
            self.position += 1
            return dict(self.saved["given"][self.position - 1]["answer"])

    async def result(self) -> Result | None:
        """None once it has a question that a person has to answer."""
        either: list[asyncio.Future[Any]] = [self._work, self._asked]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return self._work.result() if self._work.done() else None

    def hold(self) -> None:
        if len(_held) >= MAX_HELD:
            _held.pop(next(iter(_held)))._work.cancel()
        _held[self.run.task.id] = self
        self._watcher = asyncio.create_task(self._close_when_task_ends(self.run))

    async def close(self) -> None:
        self._work.cancel()
        await asyncio.wait([self._work])

    async def _close_when_task_ends(self, run: Run) -> None:
        try:
            while self.run is run and not self._work.done():
                with suppress(Exception):
                    if await run.last_event(TaskEnded):
                        break
                await asyncio.sleep(LOOK_INTERVAL_S)
        finally:
            if self.run is run:
                _held.pop(run.task.id, None)
                await self.close()
