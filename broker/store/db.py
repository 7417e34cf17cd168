"""What a unit of work sees: one connection, and SQL that SQLite and PostgreSQL both run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from broker.errors import BrokerError

T = TypeVar("T")
Row = Mapping[str, Any]
Unit = Callable[["Db"], Any]
Flush = Callable[["Db", list[Any]], None]
Notice = tuple[str, str]

REPORTS_PER_LANE = 2


class StoreUnavailable(BrokerError):
    """The database or the bucket cannot do its work."""

    CODE, DETAIL = "store_unavailable", "The store is not available. Check its disk or server, then try again."

    def __init__(self, cause: Exception) -> None:
        # The cause may name hosts and users, so it is for the log and the operator's terminal.
        self.cause = cause
        super().__init__(503, self.CODE, self.DETAIL, retry_after_s=1)

    def __str__(self) -> str:
        return f"{self.detail} ({self.cause})"


class StoreDamaged(StoreUnavailable):
    """The database has found one of its own pages corrupt."""

    CODE = "store_damaged"
    DETAIL = (
        "The database is damaged. Stop the broker, check the disk, keep a copy of the data, "
        "and run `broker restore` on an empty data_dir or database."
    )


@dataclass(slots=True)
class Batch:
    outcomes: list[tuple[Any, Exception | None]]
    notices: list[Notice]


class Db(ABC):
    """Parameters are written `?`. Columns are read by name."""

    outage: tuple[type[Exception], ...]
    """The driver's errors for a database that cannot do its work. They fail the whole batch."""

    def __init__(self) -> None:
        self._deferred: list[tuple[Flush, Any]] = []
        self._notices: list[Notice] = []
        self.cache: dict[object, Any] = {}
        """For what units that write have read. It is emptied whenever another node may have written."""

    @abstractmethod
    def run(self, sql: str, *params: Any) -> int:
        """Returns the number of rows changed."""

    @abstractmethod
    def all(self, sql: str, *params: Any) -> list[Row]: ...

    @abstractmethod
    def many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def scan(self, sql: str, page: int) -> Iterator[list[Row]]:
        """For a result too large for memory. It needs a transaction."""

    @abstractmethod
    def check_integrity(self) -> None:
        """Reads every table, and raises the driver's error for a damaged page."""

    def is_outage(self, error: Exception) -> bool:
        return isinstance(error, self.outage)

    def savepoint(self, sql: str) -> None:
        """A driver may put this off until its next statement."""
        self.run(sql)

    def be_patient(self) -> None:  # noqa: B027
        """Says that this unit may pause for long between statements, and is not to be taken for a frozen node."""

    def one(self, sql: str, *params: Any) -> Row | None:
        rows = self.all(sql, *params)
        return rows[0] if rows else None

    def insert_at_once(self, into: str, rows: Sequence[Sequence[Any]], ending: str = "") -> None:
        """As one statement. FTS5 writes a segment for each, which makes `many` slow on a table that it indexes."""
        values = ",".join(f"({marks(row)})" for row in rows)
        self.run(f"INSERT INTO {into} VALUES {values} {ending}", *(value for row in rows for value in row))

    def at_commit(self, flush: Flush, item: Any) -> None:
        """Has `flush` called once, in this transaction, with the items of every unit that succeeded."""
        self._deferred.append((flush, item))

    def announce(self, topic: str, key: str = "") -> None:
        """Tells listeners once this unit has committed. A notice is a hint to look, and may be lost."""
        self._notices.append((topic, key))

    def apply(self, units: Iterable[Unit]) -> Batch:
        """Runs units inside the driver's open transaction. One that raises is undone alone."""
        self._deferred, self._notices = [], []
        outcomes = [self._apply_one(unit) for unit in units]
        while self._deferred:
            items: dict[Flush, list[Any]] = {}
            for flush, item in self._deferred:
                items.setdefault(flush, []).append(item)
            self._deferred = []
            for flush, batch in items.items():
                flush(self, batch)
        return Batch(outcomes, self._notices)

    def _apply_one(self, unit: Unit) -> tuple[Any, Exception | None]:
        deferred, notices = len(self._deferred), len(self._notices)
        try:
            return self._whole_or_not_at_all(unit), None
        except Exception as error:
            if self.is_outage(error):
                raise
            del self._deferred[deferred:], self._notices[notices:]
            return None, error

    def _whole_or_not_at_all(self, unit: Unit) -> Any:
        self.savepoint("SAVEPOINT unit")
        try:
            value = unit(self)
        except Exception as error:
            if not self.is_outage(error):
                self.savepoint("ROLLBACK TO SAVEPOINT unit")
                self.savepoint("RELEASE SAVEPOINT unit")
            raise
        self.savepoint("RELEASE SAVEPOINT unit")
        return value


class Listener(Protocol):
    def hear(self, notice: Notice) -> None:
        """A notice from another node."""

    def wake_all(self) -> None:
        """Notices may have been missed."""


class Driver(Protocol):
    """Each method raises `StoreUnavailable` when the database cannot do its work."""

    async def commit(self, units: Sequence[Unit]) -> Batch:
        """Applies the units in one transaction that no other writer overlaps, and makes it durable."""

    async def read(self, unit: Callable[[Db], T]) -> T:
        """Runs a short, indexed read."""

    async def report(self, unit: Callable[[Db], T]) -> T:
        """Runs a long read on one snapshot, away from the event loop and from tasks."""

    async def check_if_quick(self) -> None:
        """Checks the database's integrity, if that takes only a moment."""

    async def empty_log(self) -> None:
        """Drops old versions of pages from the write-ahead log, as far as the database allows."""

    async def checkpoint(self) -> None:
        """Copies the log into the database, beside the commits. Otherwise one of them has to, and all wait for it."""

    async def join(self, listener: Listener, *, alone: bool) -> None:
        """Counts as a server until closed. Raises `SetupError` if this one or another has to be alone and is not."""

    def stop_waiting(self) -> None:
        """From now on, an outage is an error at once. A server's driver may otherwise wait a short one out."""

    async def close(self) -> None: ...


def marks(values: Sequence[Any]) -> str:
    """The placeholders for `IN (…)` or `VALUES (…)`."""
    return ",".join("?" * len(values)) or "NULL"


class Where:
    """Gathers the conditions of a query and their parameters. It formats as the clause."""

    def __init__(self) -> None:
        self._conditions: list[str] = []
        self.params: list[Any] = []

    def add(self, condition: str, *params: Any) -> "Where":
        """Leaves the condition out if a parameter is None."""
        if None not in params:
            self._conditions.append(f"({condition})")
            self.params += params
        return self

    def __str__(self) -> str:
        return " AND ".join(self._conditions) or "1 = 1"
