"""How many attempts each executor is running on this node."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from broker.routing.executors import Executor


class Capacity:
    def __init__(self) -> None:
        self.wanted: Counter[str] = Counter()
        """Running, or waiting for a slot."""
        self._slots: dict[tuple[str, int], asyncio.Semaphore] = {}
        self._lanes: dict[tuple[str, str], asyncio.Lock] = {}

    def is_full(self, executor: Executor) -> bool:
        return executor.max_running is not None and self.wanted[executor.name] >= executor.max_running

    @asynccontextmanager
    async def slot(self, executor: Executor, lane: str) -> AsyncIterator[None]:
        """Each lane has one place in the line for a slot, so lanes take turns."""
        assert executor.max_running
        slots = self._slots.setdefault((executor.name, executor.max_running), asyncio.Semaphore(executor.max_running))
        async with self._lanes.setdefault((executor.name, lane), asyncio.Lock()):
            await slots.acquire()
        try:
            yield
        finally:
            slots.release()
