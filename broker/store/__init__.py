"""Units of work: plain functions of a `Db`, written in groups and acknowledged after the commit."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Concatenate, ParamSpec

from broker.config import Config
from broker.errors import SetupError, needs_extra
from broker.store.db import Db, Driver, Notice, Row, StoreDamaged, StoreUnavailable, T, Unit, Where, marks
from broker.store.migrations import migrate
from broker.store.sqlite import SqliteDriver

__all__ = [
    "DATABASE_FILE",
    "IN_DOUBT",
    "Db",
    "Row",
    "Signal",
    "Store",
    "StoreUnavailable",
    "Where",
    "check_integrity",
    "marks",
    "open_store",
    "opened",
    "require_database",
    "write_once",
]

P = ParamSpec("P")
log = logging.getLogger(__name__)

DATABASE_FILE = "broker.db"
# Bounds how long one batch keeps the event loop.
MAX_BATCH = 256
LINGER_S = 0.005
JOINING_TURNS = 6
IN_DOUBT = "in_doubt"
"""The topic that says notices may have been lost, with the answer to a commit or with the line to other nodes."""
CHECK_TIMEOUT_S = 2


class Signal(asyncio.Event):
    """One waiter's view of the notices on a topic."""

    async def next(self, timeout_s: float) -> None:
        """Waits for a notice since the last call, but no longer than the timeout."""
        if not self.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self.wait()
        self.clear()


class Store:
    """Runs units of work on the database, and passes their notices on."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.is_shared = False
        """Whether other nodes write to it too."""
        self._queue: list[tuple[Unit, asyncio.Future[Any]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._lingering: asyncio.TimerHandle | None = None
        self._signals: dict[Notice, set[Signal]] = {}
        self._subscribers: dict[str, list[Callable[[str], None]]] = {}
        self._subscribers_to_others: dict[str, list[Callable[[str], None]]] = {}
        self._write_failed = False
        self._was_checked = False
        self._damage: StoreDamaged | None = None

    def write(self, unit: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Queues a unit. Units run in the order queued, even if nobody waits or the waiter is cancelled."""
        future = self._enqueue(lambda db: unit(db, *args, **kwargs))
        self._start_committing()
        return future

    def write_behind(
        self, unit: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Queues a unit that nothing waits for. It lingers a moment, to share the commit of the next write."""
        future = self._enqueue(lambda db: unit(db, *args, **kwargs))
        future.add_done_callback(_log_failure)
        if not (self._committer or self._lingering):
            self._lingering = future.get_loop().call_later(LINGER_S, self._start_committing)
        return future

    async def read(self, unit: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For short, indexed reads."""
        try:
            return await self._driver.read(lambda db: unit(db, *args, **kwargs))
        except StoreDamaged as damage:
            self._note(damage)
            raise

    async def report(self, unit: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For long reads, which get a connection and a snapshot of their own."""
        try:
            return await self._driver.report(lambda db: unit(db, *args, **kwargs))
        except StoreDamaged as damage:
            self._note(damage)
            raise

    @contextmanager
    def watch(self, topic: str, key: str = "") -> Iterator[Signal]:
        """Start watching before reading, so that no change falls between the two."""
        signal = Signal()
        signals = self._signals.setdefault((topic, key), set())
        signals.add(signal)
        try:
            yield signal
        finally:
            signals.remove(signal)
            if not signals:
                del self._signals[topic, key]

    def subscribe(self, topic: str, listener: Callable[[str], None], *, own_only: bool = False) -> None:
        """With `own_only`, what other nodes announce is left to them."""
        self._subscribers.setdefault(topic, []).append(listener)
        if not own_only:
            self._subscribers_to_others.setdefault(topic, []).append(listener)

    async def join(self, *, alone: bool) -> None:
        """Counts as a server from now on, and hears the others. Raises `SetupError` if one cannot be alone."""
        await self._driver.join(self, alone=alone)
        self.is_shared = not alone

    def hear(self, notice: Notice) -> None:
        self._deliver(notice, self._subscribers_to_others)

    def wake_all(self) -> None:
        for signals in self._signals.values():
            for signal in signals:
                signal.set()
        self._deliver((IN_DOUBT, ""), self._subscribers)

    def stop_waiting(self) -> None:
        """For a server that is stopping, which an outage must not hold up."""
        self._driver.stop_waiting()

    async def check(self) -> None:
        """Raises `StoreUnavailable`. A full disk still reads, so after a failed write it takes a write to pass."""
        if not self._was_checked:
            self._was_checked = True
            try:
                await self._driver.check_if_quick()
            except StoreDamaged as damage:
                self._note(damage)
        if self._damage:
            raise StoreDamaged(self._damage.cause)
        if self._write_failed:
            await self.write(_rewrite_head)
            self._write_failed = False
        try:
            async with asyncio.timeout(CHECK_TIMEOUT_S):
                await self.read(lambda db: db.all("SELECT seq FROM chain_head"))
        except TimeoutError as error:
            raise StoreUnavailable(error) from error

    async def empty_log(self) -> None:
        await self._driver.empty_log()

    async def checkpoint(self) -> None:
        await self._driver.checkpoint()

    def _note(self, damage: StoreDamaged) -> None:
        """Damage does not heal, and the next probe may read only sound pages, so it counts until a restart."""
        if self._damage is None:
            log.error("the database is damaged", extra={"error": str(damage)})
        self._damage = damage

    def _deliver(self, notice: Notice, subscribers: dict[str, list[Callable[[str], None]]]) -> None:
        for signal in self._signals.get(notice, ()):
            signal.set()
        for listener in subscribers.get(notice[0], ()):
            listener(notice[1])

    async def close(self) -> None:
        self.stop_waiting()
        self._start_committing()
        if self._committer:
            await self._committer
        await self._driver.close()

    def _enqueue(self, unit: Callable[[Db], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.append((unit, future))
        return future

    def _start_committing(self) -> None:
        if self._lingering:
            self._lingering.cancel()
            self._lingering = None
        self._committer = self._committer or asyncio.create_task(self._commit_queue())

    async def _commit_queue(self) -> None:
        try:
            while self._queue:
                await self._let_others_join()
                group, self._queue = self._queue[:MAX_BATCH], self._queue[MAX_BATCH:]
                await self._commit(group)
                if self._write_failed:
                    # The futures' callbacks run first, and may stop the units that rest on a lost one.
                    await asyncio.sleep(0)
        finally:
            self._committer = None

    async def _let_others_join(self) -> None:
        """A commit costs far more than a unit, so work that is ready to run gets to add its own."""
        for _ in range(JOINING_TURNS):
            queued = len(self._queue)
            await asyncio.sleep(0)
            if not queued < len(self._queue) < MAX_BATCH:
                return

    async def _commit(self, group: list[tuple[Unit, asyncio.Future[Any]]]) -> None:
        try:
            batch = await self._driver.commit([unit for unit, _ in group])
            outcomes, notices = batch.outcomes, batch.notices
        except Exception as failure:
            log.error("a commit failed", exc_info=failure)
            self._write_failed = True
            if isinstance(failure, StoreDamaged):
                self._note(failure)
            outcomes, notices = [(None, failure)] * len(group), [(IN_DOUBT, "")]
        for (_, future), (value, error) in zip(group, outcomes, strict=True):
            if future.cancelled():
                continue
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)
        for notice in dict.fromkeys(notices):
            self._deliver(notice, self._subscribers)


def _rewrite_head(db: Db) -> None:
    for step in (1, -1):
        db.run("UPDATE chain_head SET seq = seq + ?", step)


def _log_failure(future: asyncio.Future[Any]) -> None:
    if error := future.exception():
        log.warning("a record was not written", extra={"error": repr(error)})


def _driver(config: Config) -> Driver:
    if config.database is None:
        return SqliteDriver(config.data_dir / DATABASE_FILE)
    with needs_extra("cluster", "`database`"):
        from broker.store.postgres import PostgresDriver
    return PostgresDriver(config.database.get_secret_value())


async def open_store(config: Config) -> Store:
    config.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    store = Store(_driver(config))
    try:
        await store.write(migrate)
    except Exception:
        await store.close()
        raise
    return store


@asynccontextmanager
async def opened(config: Config) -> AsyncIterator[Store]:
    store = await open_store(config)
    try:
        yield store
    finally:
        await store.close()


def require_database(config: Config) -> None:
    """For a command that only reads. Opening would make an empty database, which would pass for the real one."""
    if not (config.database or (config.data_dir / DATABASE_FILE).exists()):
        raise SetupError(f"There is no database in {config.data_dir}. Check --config.")


def check_integrity(config: Config) -> None:
    """Reads the whole database, without holding up a server's writes. Raises `StoreUnavailable`."""
    _once(config, lambda store: store.report(lambda db: db.check_integrity()))


def write_once(config: Config, unit: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs one unit from code that has no store, such as a command. A server may be running meanwhile."""
    return _once(config, lambda store: store.write(unit, *args, **kwargs))


def _once(config: Config, use: Callable[[Store], Awaitable[T]]) -> T:
    async def run() -> T:
        async with opened(config) as store:
            return await use(store)

    # On a thread of its own, since the caller's may already have an event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(run())).result()
