"""How many attempts each executor is running on this node."""

import asyncio
from collections import Counter

from broker.routing.executors import Executor


class Capacity:
    def __init__(self) -> None:
        self.wanted: Counter[str] = Counter()
        """Running, or waiting for a slot."""
        self._slots: dict[tuple[str, int], asyncio.Semaphore] = {}

    def is_full(self, executor: Executor) -> bool:
        return executor.max_running is not None and self.wanted[executor.name] >= executor.max_running

    def slots(self, executor: Executor) -> asyncio.Semaphore | None:
        if executor.max_running is None:
            return None
        return self._slots.setdefault((executor.name, executor.max_running), asyncio.Semaphore(executor.max_running))
