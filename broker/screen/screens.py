"""The screens that are open on this node, and what it keeps of those whose tasks wait."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from broker.journal import tasks
from broker.schemas.tasks import ENDED
from broker.store import Store, StoreUnavailable

if TYPE_CHECKING:
    from broker.screen.screen import Screen

MAX_KEPT_PER_TEAM = 32
# A notice can be lost.
RECHECK_S = 60


class Screens:
    def __init__(self, store: Store) -> None:
        self.open: dict[str, Screen] = {}
        """By task."""
        self._store = store
        self._kept: dict[str, tuple[str, str, asyncio.Task[None]]] = {}
        """By task: its lane, its browser's profile, and what forgets that."""

    def count(self, lane: str) -> int:
        return sum(screen.lane == lane for screen in self.open.values())

    def keep(self, task_id: str, lane: str, profile: str, seconds: float) -> None:
        """In memory only, and no longer than the task lasts."""
        self._kept[task_id] = lane, profile, asyncio.create_task(self._forget(task_id, seconds))
        for oldest in [each for each, kept in self._kept.items() if kept[0] == lane][:-MAX_KEPT_PER_TEAM]:
            self.take_profile(oldest)

    def take_profile(self, task_id: str) -> str | None:
        if task_id not in self._kept:
            return None
        _, profile, forgetting = self._kept.pop(task_id)
        forgetting.cancel()
        return profile

    def close(self) -> None:
        for task_id in list(self._kept):
            self.take_profile(task_id)

    async def _forget(self, task_id: str, seconds: float) -> None:
        with suppress(TimeoutError, StoreUnavailable), self._store.watch(tasks.PAUSED, task_id) as paused:
            async with asyncio.timeout(seconds):
                while (row := await self._store.read(tasks.find, task_id)) and row["status"] not in ENDED:
                    await paused.next(RECHECK_S)
        del self._kept[task_id]
