"""Calls that wait for other holds to settle, first come first served. The database still decides what fits."""

import asyncio
import time
from collections.abc import Callable
from weakref import WeakValueDictionary

from broker.ledger import balances, holds
from broker.ledger.holds import Crowded, Hold
from broker.store import Db, Store

HOLD_TIMEOUT_S = 60.0
POLL_S = 0.5


class HoldQueue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def place(self, hold: Hold, intent: Callable[[Db, int], object]) -> int:
        """Places the hold and, in the same transaction, calls `intent` with its output cap. Returns the cap."""

        def unit(db: Db, patient: bool) -> int:
            cap = holds.place(db, hold, patient=patient)
            intent(db, cap)
            return cap

        if hold.accounts and (budgets := hold.accounts[-1].source) and not budgets.is_open:
            await balances.ensure_open(self._store, budgets)
        try:
            line = next((self._lines[a.key] for a in hold.accounts if a.key in self._lines), None)
            if line is None:
                try:
                    return await self._store.write(unit, True)
                except Crowded as crowded:
                    line = self._lines.setdefault(crowded.account.key, asyncio.Lock())
            return await self._wait_in(line, unit)
        except asyncio.CancelledError:
            # The unit runs even though nobody waits for it any more.
            self._store.write_behind(holds.settle, hold.id, None)
            raise

    async def _wait_in(self, line: asyncio.Lock, unit: Callable[[Db, bool], int]) -> int:
        deadline = time.monotonic() + HOLD_TIMEOUT_S
        async with line:
            with self._store.watch(holds.FREED) as freed:
                while True:
                    try:
                        return await self._store.write(unit, time.monotonic() < deadline)
                    except Crowded:
                        await freed.next(POLL_S)
