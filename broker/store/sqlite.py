"""The SQLite driver.

Statements run on the event loop, and only the wait for the disk runs on a thread: a thread that ran the statements
would queue for the interpreter lock after each one.
"""

import asyncio
import fcntl
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from broker.errors import SetupError
from broker.store.db import REPORTS_PER_LANE, Batch, Db, Listener, Row, StoreDamaged, StoreUnavailable, T, Unit
from broker.util.lanes import FairPool

BUSY_WAIT_S = 10
BUSY_POLL_S = 0.005
WAL_BYTES = 32 * 2**20
QUICKLY_CHECKED_BYTES = 256 * 2**20
# The first with RETURNING.
OLDEST_VERSION = (3, 35)
WRITING = (
    "journal_mode = WAL",
    "synchronous = FULL",
    # On a Mac, a plain fsync leaves the data in the drive's cache.
    "fullfsync = ON",
    "secure_delete = ON",
    "temp_store = MEMORY",
    "cache_size = -16000",
    "wal_autocheckpoint = 4000",
    f"journal_size_limit = {WAL_BYTES}",
    "busy_timeout = 0",
)


class SqliteDb(Db):
    """One connection to the file."""

    outage = (sqlite3.OperationalError,)

    def __init__(self, path: Path, *pragmas: str) -> None:
        super().__init__()
        self.connection = sqlite3.connect(
            path, timeout=BUSY_WAIT_S, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        self.connection.row_factory = sqlite3.Row
        for pragma in pragmas:
            self.connection.execute(f"PRAGMA {pragma}").fetchall()

    def run(self, sql: str, *params: Any) -> int:
        return self.connection.execute(sql, params).rowcount

    def all(self, sql: str, *params: Any) -> list[Row]:
        return self.connection.execute(sql, params).fetchall()

    def many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self.connection.executemany(sql, rows)

    def scan(self, sql: str, page: int) -> Iterator[list[Row]]:
        cursor = self.connection.execute(sql)
        while rows := cursor.fetchmany(page):
            yield rows

    def is_outage(self, error: Exception) -> bool:
        # Damage has no class of its own.
        return super().is_outage(error) or _is_damage(error)

    def check_integrity(self) -> None:
        if (finding := self.all("PRAGMA quick_check(1)")[0]["quick_check"]) != "ok":
            raise StoreDamaged(sqlite3.DatabaseError(finding.splitlines()[-1]))

    def close(self) -> None:
        self.connection.close()


class SqliteWriter(SqliteDb):
    """Undoes a unit by going back to the batch's savepoint and repeating the statements of the units before it.

    A savepoint for each unit would copy every page that the unit changes, and few units fail after a change.
    """

    def __init__(self, path: Path, *pragmas: str) -> None:
        super().__init__(path, *pragmas)
        self._changes: list[tuple[Callable[[str, Any], sqlite3.Cursor], str, Any]] = []
        self._execute, self._execute_many = self.connection.execute, self.connection.executemany

    def run(self, sql: str, *params: Any) -> int:
        changed = self._execute(sql, params).rowcount
        self._changes.append((self._execute, sql, params))
        return changed

    def all(self, sql: str, *params: Any) -> list[Row]:
        rows = self._execute(sql, params).fetchall()
        if not sql.startswith("SELECT"):
            self._changes.append((self._execute, sql, params))
        return rows

    def many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        # Noted first, since one that fails has made the changes of its earlier rows.
        self._changes.append((self._execute_many, sql, rows := list(rows)))
        self._execute_many(sql, rows)

    def apply(self, units: Iterable[Unit]) -> Batch:
        self._save()
        try:
            return super().apply(units)
        finally:
            self._changes = []

    def _save(self) -> None:
        self._execute("SAVEPOINT batch")
        self._changes = []

    def _whole_or_not_at_all(self, unit: Unit) -> Any:
        before = len(self._changes)
        try:
            return unit(self)
        except Exception as error:
            if len(self._changes) > before and not self.is_outage(error):
                self._go_back_to(before)
            raise

    def _go_back_to(self, change: int) -> None:
        try:
            self._execute("ROLLBACK TO SAVEPOINT batch")
            for execute, sql, params in self._changes[:change]:
                execute(sql, params).fetchall()
            self._save()
        except sqlite3.Error as error:
            raise sqlite3.OperationalError(f"a batch could not be repeated: {error}") from error


class SqliteDriver:
    """One writer, one reader for the event loop, and a connection of its own for each report."""

    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < OLDEST_VERSION:
            fix = "Use a Python with 3.35 or later, such as conda's or uv's, or set `database` to a PostgreSQL."
            raise SetupError(f"This Python has SQLite {sqlite3.sqlite_version}, which is too old. {fix}")
        self._path = path
        with _as_store_errors():
            self._writer = SqliteWriter(path, *WRITING)
            self._reader = SqliteDb(path, "query_only = ON")
        self._commits = ThreadPoolExecutor(1, "commit")
        self._reports = FairPool(REPORTS_PER_LANE, "report")
        self._presence = ExitStack()

    async def commit(self, units: Sequence[Unit]) -> Batch:
        with _as_store_errors():
            await self._begin()
            try:
                batch = self._writer.apply(units)
                await asyncio.wrap_future(self._commits.submit(self._writer.connection.commit))
            except Exception:
                self._writer.connection.rollback()
                raise
        return batch

    async def _begin(self) -> None:
        # Another process, such as `broker keys`, may be writing. SQLite's own wait would stall the event loop.
        for _ in range(int(BUSY_WAIT_S / BUSY_POLL_S)):
            try:
                self._writer.run("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            await asyncio.sleep(BUSY_POLL_S)
        self._writer.run("BEGIN IMMEDIATE")

    async def read(self, unit: Callable[[Db], T]) -> T:
        try:
            return unit(self._reader)
        except sqlite3.DatabaseError:
            with _as_store_errors():
                raise

    async def report(self, unit: Callable[[Db], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._reports, self._report, unit)

    def _report(self, unit: Callable[[Db], T]) -> T:
        with _as_store_errors(), closing(SqliteDb(self._path, "query_only = ON")) as db:
            db.run("BEGIN")
            return unit(db)

    async def check_if_quick(self) -> None:
        if self._path.stat().st_size <= QUICKLY_CHECKED_BYTES:
            await self.report(lambda db: db.check_integrity())

    async def empty_log(self) -> None:
        await self.checkpoint("TRUNCATE")

    async def checkpoint(self, mode: str = "PASSIVE") -> None:
        def checkpoint() -> None:
            # Waiting for a long report to end would hold up every write.
            with _as_store_errors():
                SqliteDb(self._path, "busy_timeout = 50", f"wal_checkpoint({mode})").close()

        await asyncio.get_running_loop().run_in_executor(self._reports, checkpoint)

    async def join(self, listener: Listener, *, alone: bool) -> None:
        lock = self._presence.enter_context(self._path.with_name("server.lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            folder = self._path.parent
            raise SetupError(f"Another broker is serving {folder}. Stop it, or use another data_dir.") from None

    def stop_waiting(self) -> None:
        """A file has no outage that is worth waiting for."""

    async def close(self) -> None:
        self._commits.shutdown()
        self._reports.shutdown(wait=False, cancel_futures=True)
        self._reader.close()
        self._writer.close()
        self._presence.close()


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if _is_damage(error):
            raise StoreDamaged(error) from error
        if isinstance(error, sqlite3.OperationalError):
            raise StoreUnavailable(error) from error
        raise
