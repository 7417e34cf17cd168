"""One connection to PostgreSQL, which takes the SQL that the broker writes for both databases."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import psycopg
from psycopg.rows import dict_row
from psycopg.types.numeric import Int8Dumper, IntLoader

from broker.errors import BrokerError
from broker.store.db import Db, Row
from broker.util.ids import new_id

CONNECTING: dict[str, Any] = {
    "autocommit": True,
    "client_encoding": "UTF8",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
    "fallback_application_name": "broker",
}
OUTAGES = (psycopg.OperationalError, psycopg.InternalError, psycopg.errors.InsufficientPrivilege)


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
        self._url, self._settings = url, settings
        self.connect()

    def connect(self) -> None:
        self.connection = psycopg.connect(self._url, row_factory=dict_row, prepare_threshold=1, **CONNECTING)
        self.connection.prepared_max = 512
        self.connection.adapters.register_dumper(int, Int8Dumper)
        self.connection.adapters.register_dumper(bool, _BoolAsInteger)
        self.connection.adapters.register_loader("numeric", IntLoader)
        self._cursors: dict[str, psycopg.RawCursor[Any]] = {}
        self._postponed: list[str] = []
        self.script(self._settings)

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
