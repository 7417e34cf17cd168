"""The PostgreSQL driver.

Units run on threads. A batch holds one advisory lock, so writers on all nodes take turns as they do on SQLite. A batch
whose connection is lost counts as failed, though it may have committed: its callers go on as after a crash. Work
that has not begun waits for a server that is away, so that a restart costs the other tasks nothing.
"""

import asyncio
import logging
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import count
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from psycopg.types.numeric import Int8Dumper, IntLoader

from broker.errors import BrokerError, SetupError
from broker.store import postgres_notices
from broker.store.db import REPORTS_PER_LANE, Batch, Db, Listener, Row, StoreDamaged, StoreUnavailable, T, Unit
from broker.util.ids import new_id
from broker.util.lanes import FairPool

log = logging.getLogger(__name__)

OUTAGE_TIMEOUT_S = 30
RECONNECT_S = 0.2
WRITE_LOCK = 0x62726F6B6572
CONNECTING: dict[str, Any] = {
    "autocommit": True,
    "client_encoding": "UTF8",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
    "fallback_application_name": "broker",
}
# The server ends the session of a node that freezes or vanishes while it holds the lock.
WRITING = (
    "SET idle_in_transaction_session_timeout = '5s'; SET tcp_user_timeout = '5s'; SET lock_timeout = '15s'; "
    "SET default_transaction_isolation = 'read committed'; SET jit = off; "
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
)
READING = "SET default_transaction_read_only = on; SET jit = off"
OUTAGES = (psycopg.OperationalError, psycopg.InternalError, psycopg.errors.InsufficientPrivilege)
DAMAGE = (psycopg.errors.DataCorrupted, psycopg.errors.IndexCorrupted)


@lru_cache(1024)
def _dialect(sql: str) -> str:
    if sql.lstrip().startswith(("CREATE TABLE", "ALTER TABLE")):
        # As in SQLite, text sorts by its bytes and every integer has 64 bits.
        return re.sub(r"\bINTEGER\b", "BIGINT", re.sub(r"\bTEXT\b", 'TEXT COLLATE "C"', sql))
    numbers = count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], sql)


class _BoolAsInteger(Int8Dumper):
    def dump(self, obj: Any) -> bytes:
        return b"1" if obj else b"0"


class PostgresDb(Db):
    """One connection to the server."""

    outage = OUTAGES

    def __init__(self, url: str, settings: str) -> None:
        super().__init__()
        self.connection = psycopg.connect(url, row_factory=dict_row, prepare_threshold=1, **CONNECTING)
        self.connection.prepared_max = 512
        self.connection.adapters.register_dumper(int, Int8Dumper)
        self.connection.adapters.register_dumper(bool, _BoolAsInteger)
        self.connection.adapters.register_loader("numeric", IntLoader)
        self._cursors: dict[str, psycopg.RawCursor[Any]] = {}
        self._postponed: list[str] = []
        self.script(settings)

    def script(self, *statements: str) -> None:
        """Sends statements without parameters in one round trip, after any that were postponed."""
        text, self._postponed = "; ".join([*self._postponed, *statements]), []
        result = self.connection.pgconn.exec_(text.encode())
        if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.OperationalError(result.get_error_message())

    def check_integrity(self) -> None:
        # Otherwise a count may read an index in place of the table.
        self.script("SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off")
        for table in self.all("SELECT quote_ident(tablename) AS name FROM pg_tables WHERE schemaname = current_schema"):
            self.all(f"SELECT COUNT(*) FROM {table['name']}")

    def savepoint(self, sql: str) -> None:
        self._postponed.append(sql)

    def be_patient(self) -> None:
        self.script("SET LOCAL idle_in_transaction_session_timeout = 0")

    def run(self, sql: str, *params: Any) -> int:
        return self._execute(sql, params).rowcount

    def all(self, sql: str, *params: Any) -> list[Row]:
        cursor = self._execute(sql, params)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if len(rows := list(rows)) == 1:
            self._execute(sql, rows[0])
        elif rows:
            self._cursor(sql).executemany(_dialect(sql), rows)

    def scan(self, sql: str, page: int) -> Iterator[list[Row]]:
        with self.connection.cursor(new_id("scan")) as cursor:
            cursor.execute(sql)
            while rows := cursor.fetchmany(page):
                yield list(rows)

    def _execute(self, sql: str, params: Sequence[Any]) -> psycopg.RawCursor[Any]:
        try:
            return self._cursor(sql).execute(_dialect(sql), params)
        except psycopg.DataError:
            if any(isinstance(value, str) and "\0" in value for value in params):
                raise BrokerError(422, "invalid_request", "This text may not contain a NUL character.") from None
            raise
        except psycopg.errors.ProgramLimitExceeded:
            raise BrokerError(422, "invalid_request", "A name is too long to be stored. Shorten it.") from None

    def _cursor(self, sql: str) -> psycopg.RawCursor[Any]:
        if self._postponed:
            self.script()
        # A cursor keeps what it has worked out about its last statement, so each statement has its own.
        if sql not in self._cursors:
            if len(self._cursors) >= 512:
                self._cursors.clear()
            self._cursors[sql] = psycopg.RawCursor(self.connection, row_factory=dict_row)
        return self._cursors[sql]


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
            batch = db.apply(units)
            db.script(*postgres_notices.statements(db.connection, self._node, batch.notices), "COMMIT")
            return batch

        return await self._writer.run(f"BEGIN; SELECT pg_advisory_xact_lock({WRITE_LOCK})", apply)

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
