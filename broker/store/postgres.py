"""The PostgreSQL driver.

Units run on threads. A batch holds one advisory lock, so writers on all nodes take turns as they do on SQLite. Work
waits for a server that is away, so that a restart costs the tasks nothing. A batch that loses its connection and cannot
be taken up again counts as failed, though it may have committed: its callers go on as after a crash.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import psycopg
from psycopg.conninfo import conninfo_to_dict

from broker.errors import SetupError
from broker.store import postgres_notices
from broker.store.db import REPORTS_PER_LANE, Batch, Db, Listener, StoreDamaged, StoreUnavailable, T, Unit
from broker.store.postgres_batch import BEGIN, ResumableBatch
from broker.store.postgres_db import CONNECTING, OUTAGES, PostgresDb
from broker.util.ids import new_id
from broker.util.lanes import FairPool

log = logging.getLogger(__name__)

OUTAGE_TIMEOUT_S = 30
RECONNECT_S = 0.2
# The server ends the session of a node that freezes or vanishes while it holds the lock.
WRITING = (
    "SET idle_in_transaction_session_timeout = '5s'; SET tcp_user_timeout = '5s'; SET lock_timeout = '15s'; "
    "SET default_transaction_isolation = 'read committed'; SET jit = off; "
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
)
READING = "SET default_transaction_read_only = on; SET jit = off"
DAMAGE = (psycopg.errors.DataCorrupted, psycopg.errors.IndexCorrupted)


class _Unreachable(StoreUnavailable):
    """There is no connection, and the work can safely be tried again."""


class _Outage:
    """How long the server has been away. Once that is too long, nothing waits for it until it has answered again."""

    def __init__(self) -> None:
        self.timeout_s = 0.0
        self._since: float | None = None

    async def waited_out(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                result = await attempt()
            except _Unreachable as error:
                if self._since is None:
                    self._since = time.monotonic()
                    if self.timeout_s:
                        log.warning("the database is away", extra={"error": str(error.cause)})
                if time.monotonic() - self._since >= self.timeout_s:
                    raise
                await asyncio.sleep(RECONNECT_S)
            else:
                self._since = None
                return result


class _Pool:
    """Threads with a connection each."""

    def __init__(self, url: str, settings: str, threads: ThreadPoolExecutor, outage: _Outage) -> None:
        self._url, self._settings, self._outage = url, settings, outage
        self._threads = threads
        self._open: dict[int, PostgresDb] = {}

    async def run(self, opening: str | None, work: Callable[[PostgresDb], T]) -> T:
        in_thread = asyncio.get_running_loop().run_in_executor
        return await self._outage.waited_out(lambda: in_thread(self._threads, self._run, opening, work))

    def _run(self, opening: str | None, work: Callable[[PostgresDb], T]) -> T:
        thread, repeatable = threading.get_ident(), True
        was_open = thread in self._open
        try:
            db = self._open[thread] = self._open.get(thread) or PostgresDb(self._url, self._settings)
            if opening:
                db.script(opening)
                repeatable = False
            return work(db)
        except Exception as error:
            is_outage, is_cut_off = isinstance(error, OUTAGES), True
            # Closing is the one sure way out of a transaction in any state.
            if (is_outage or opening) and (used := self._open.pop(thread, None)):
                is_cut_off = used.connection.broken
                used.connection.close()
            if not is_outage:
                raise
            if is_cut_off and repeatable:
                # The server may have restarted since this connection was last used.
                if was_open:
                    return self._run(opening, work)
                raise _Unreachable(error) from error
            raise (StoreDamaged if isinstance(error, DAMAGE) else StoreUnavailable)(error) from error

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for db in self._open.values():
            db.connection.close()


class PostgresDriver:
    def __init__(self, url: str) -> None:
        try:
            conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            # The library's own text may quote the password.
            fix = "Check its options, and percent-encode the password or give it as PGPASSWORD."
            raise SetupError(f"`database` is not an address that PostgreSQL reads. {fix}") from None
        self._url, self._node = url, new_id("node")
        self._outage, self._is_shared = _Outage(), False
        self._writer = _Pool(url, WRITING, ThreadPoolExecutor(1, "commit"), self._outage)
        self._readers = _Pool(url, READING, ThreadPoolExecutor(4, "read"), self._outage)
        self._reporters = _Pool(url, READING, FairPool(REPORTS_PER_LANE, "report"), self._outage)
        self._listening: asyncio.Task[None] | None = None

    async def commit(self, units: Sequence[Unit]) -> Batch:
        def apply(db: PostgresDb) -> Batch:
            if self._is_shared:
                db.cache.clear()
            if self._outage.timeout_s:
                return ResumableBatch(db, self._node, lambda: self._outage.timeout_s).commit(units)
            batch = db.apply(units)
            db.script(*postgres_notices.statements(db.connection, self._node, batch.notices), "COMMIT")
            return batch

        return await self._writer.run(BEGIN, apply)

    async def read(self, unit: Callable[[Db], T]) -> T:
        return await self._readers.run(None, unit)

    async def report(self, unit: Callable[[Db], T]) -> T:
        def read(db: PostgresDb) -> T:
            result = unit(db)
            db.script("COMMIT")
            return result

        return await self._reporters.run("BEGIN ISOLATION LEVEL REPEATABLE READ", read)

    async def check_if_quick(self) -> None:
        """A server that other nodes are using is not scanned at each node's start."""

    async def checkpoint(self) -> None:
        """The server has a process for this."""

    async def empty_log(self) -> None:
        """The server recycles its own."""

    async def join(self, listener: Listener, *, alone: bool) -> None:
        line = postgres_notices.Line(self._url, CONNECTING, self._node, alone)
        self._listening = asyncio.create_task(line.keep_listening(await line.connect(), listener))
        self._outage.timeout_s, self._is_shared = OUTAGE_TIMEOUT_S, not alone

    def stop_waiting(self) -> None:
        self._outage.timeout_s = 0

    async def close(self) -> None:
        if self._listening:
            self._listening.cancel()
            await asyncio.wait([self._listening])
        for pool in (self._writer, self._readers, self._reporters):
            await asyncio.to_thread(pool.close)
