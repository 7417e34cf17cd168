"""Calls that wait for other holds to settle. The database still decides what fits.

A call that fits goes at once, unless that would keep an earlier one waiting for longer than the holds that were open
when that one came.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from msgspec import Struct, field

from broker.ledger import balances, holds, stops
from broker.ledger.holds import Crowded, Hold, OutOfMoney, Room
from broker.store import Db, Store

HOLD_TIMEOUT_S = 60.0
POLL_S = 0.5
# Small calls may hold this part of an account even while a call waits for all of it.
SMALL_CALLS_SHARE = 20

Intent = Callable[[Db, int], object]


class _Waiter(Struct, eq=False):
    """A hold, and what it waits for once it has been crowded out."""

    hold: Hold
    account: str = ""
    amount: int = 0
    passed_by: set[str] = field(default_factory=set)
    """The open holds that came later and were placed while this one was first in line."""


class _NoRoom(Exception):
    """The hold does not fit whole and at once."""


class HoldQueue:
    """Places holds, and keeps the line of those that have to wait on this node."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiters: list[_Waiter] = []

    async def place(self, hold: Hold, intent: Intent, tighten: Callable[[], Awaitable[None]] | None = None) -> int:
        """Places the hold and, in the same transaction, calls `intent` with its output cap. Returns the cap.

        `tighten` may lower the hold's amounts. It is called before the hold would be cut, kept waiting or refused.
        """
        if hold.accounts and (budgets := hold.accounts[-1].source) and not budgets.is_open:
            await balances.ensure_open(self._store, budgets)
        waiter = _Waiter(hold)
        try:
            if tighten:
                try:
                    return await self._store.write(self._try, waiter, intent, only_whole=True)
                except _NoRoom:
                    await tighten()
            try:
                return await self._store.write(self._try, waiter, intent)
            except Crowded:
                return await self._wait(waiter, intent)
        except OutOfMoney as refusal:
            if refusal.code != "budget_busy":
                self._store.write_behind(stops.record, refusal, hold.fallback)
            raise
        except asyncio.CancelledError:
            # The unit runs even though nobody waits for it any more.
            self._store.write_behind(holds.settle, hold.id, None)
            raise

    async def _wait(self, waiter: _Waiter, intent: Intent) -> int:
        deadline = time.monotonic() + HOLD_TIMEOUT_S
        self._waiters.append(waiter)
        try:
            with self._store.watch(holds.FREED) as freed:
                while time.monotonic() < deadline:
                    first = self._first_in_line(waiter.account, waiter)
                    if first is None or _is_much_smaller(waiter.amount, first):
                        with suppress(Crowded):
                            return await self._store.write(self._try, waiter, intent)
                    await freed.next(POLL_S)
            return await self._store.write(self._try, waiter, intent, is_last_try=True)
        finally:
            self._waiters.remove(waiter)
            if self._waiters:
                self._store.write_behind(lambda db: db.announce(holds.FREED))

    def _try(
        self, db: Db, waiter: _Waiter, intent: Intent, *, only_whole: bool = False, is_last_try: bool = False
    ) -> int:
        hold = waiter.hold
        rooms = holds.rooms_for(db, hold)
        try:
            cap = holds.fit(rooms, hold, patient=not (is_last_try or _has_had_its_wait(db, waiter, rooms)))
            if only_whole and cap < hold.cap:
                raise _NoRoom
            if self._waiters and not is_last_try:
                self._pass_others(db, waiter, rooms, hold.amount(cap))
        except (Crowded, OutOfMoney) as error:
            if only_whole:
                raise _NoRoom from None
            if isinstance(error, Crowded):
                waiter.account, waiter.amount = error.account.key, error.amount
            raise
        holds.insert(db, hold, cap)
        intent(db, cap)
        return cap

    def _pass_others(self, db: Db, waiter: _Waiter, rooms: Sequence[Room], amount: int) -> None:
        """Raises `Crowded` if an earlier call has the better claim on the room."""
        passed = []
        for room in rooms if amount else ():
            first = self._first_in_line(room.account.key, waiter)
            if first is None or room.free - amount >= first.amount:
                continue
            for_small_calls = min(room.unspent // SMALL_CALLS_SHARE, room.unspent - first.hold.least_amount)
            allowed = max(room.unspent - first.amount, for_small_calls)
            if not _is_much_smaller(amount, first) or _held_by_passers(db, first) + amount > allowed:
                raise Crowded(room.account, amount)
            passed.append(first)
        for first in passed:
            first.passed_by.add(waiter.hold.id)

    def _first_in_line(self, account: str, before: _Waiter) -> _Waiter | None:
        first = next((other for other in self._waiters if other is before or other.account == account), None)
        return None if first is before else first


def _is_much_smaller(amount: int, waiter: _Waiter) -> bool:
    return 2 * amount <= waiter.amount


def _held_by_passers(db: Db, waiter: _Waiter) -> int:
    still_open = holds.amounts(db, list(waiter.passed_by))
    waiter.passed_by = set(still_open)
    return sum(still_open.values())


def _has_had_its_wait(db: Db, waiter: _Waiter, rooms: Sequence[Room]) -> bool:
    """Only later calls are in its way now. They may never stop coming, so it takes the cap that there is room for."""
    if not waiter.passed_by or any(room.free < waiter.hold.least_amount for room in rooms):
        return False
    return all(room.held <= _held_by_passers(db, waiter) for room in rooms if room.account.key == waiter.account)
