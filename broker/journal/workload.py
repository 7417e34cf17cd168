"""The tasks that have not ended: which are queued, running or waiting, and which count against a concurrency limit."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from broker.errors import BrokerError
from broker.events import TaskWaiting
from broker.journal import events
from broker.store import Db, Row, marks
from broker.util.money import to_nano

IDS_AT_ONCE = 500


def count_queued(db: Db) -> int:
    return int(db.all("SELECT COUNT(*) AS n FROM tasks WHERE status = 'queued'")[0]["n"])


def runnable(db: Db, task_ids: Sequence[str] | None = None) -> list[Row]:
    """The tasks that are queued or running: all of them, or those among these."""
    sql = "SELECT id, status, executor, lane, epoch FROM tasks WHERE status IN ('queued', 'running')"
    return db.all(sql) if task_ids is None else db.all(f"{sql} AND id IN ({marks(task_ids)})", *task_ids)


def owners(db: Db, task_ids: Sequence[str]) -> list[Row]:
    pages = (task_ids[start : start + IDS_AT_ONCE] for start in range(0, len(task_ids), IDS_AT_ONCE))
    sql = "SELECT id, epoch, cancelling FROM tasks WHERE id IN ({})"
    return [row for page in pages for row in db.all(sql.format(marks(page)), *page)]


def running(db: Db) -> list[Row]:
    return db.all("SELECT id, executor FROM tasks WHERE status = 'running' ORDER BY id")


def queues(db: Db) -> list[tuple[str, str]]:
    """Each executor and lane that has queued tasks, the one that has waited longest first."""
    rows = db.all("SELECT executor, lane FROM tasks WHERE status = 'queued' GROUP BY executor, lane ORDER BY MIN(id)")
    return [(row["executor"], row["lane"]) for row in rows]


def queue_sizes(db: Db) -> dict[str, tuple[int, int]]:
    """By executor, how many tasks are queued, and since when the oldest has been."""
    since = "MIN(COALESCE(requeued_ms, created_ms))"
    rows = db.all(f"SELECT executor, COUNT(*) AS n, {since} AS since_ms FROM tasks WHERE status = 'queued' GROUP BY 1")
    return {row["executor"]: (row["n"], row["since_ms"]) for row in rows}


def next_in_queue(db: Db, executor: str, lane: str, after: str) -> str | None:
    sql = "SELECT id FROM tasks WHERE status = 'queued' AND executor = ? AND lane = ? AND id > ? ORDER BY id LIMIT 1"
    row = db.one(sql, executor, lane, after)
    return row["id"] if row else None


def expired(db: Db, now_ms: int, limit: int) -> list[str]:
    return [row["id"] for row in db.all("SELECT id FROM tasks WHERE expires_ms <= ? LIMIT ?", now_ms, limit)]


def paused(db: Db) -> list[str]:
    return [row["id"] for row in db.all("SELECT id FROM tasks WHERE waiting_for = 'pause' ORDER BY id")]


def budget_waiters(db: Db, page: int) -> Iterator[Row]:
    for rows in db.scan("SELECT * FROM tasks WHERE waiting_for = 'budget' ORDER BY id", page):
        yield from rows


def money_needed(db: Db, waiter: Row) -> int:
    """For its next call. Where that cannot be read it is 0, so that the task is woken to find out for itself."""
    try:
        return to_nano(Decimal(events.at(db, waiter["id"], waiter["waiting_seq"], TaskWaiting).detail["needed_usd"]))
    except (BrokerError, LookupError, TypeError, ValueError, ArithmeticError):
        return 0


def budget_waiters_mark(db: Db) -> tuple[int, str | None]:
    """It changes whenever a task starts or stops waiting for a budget."""
    [row] = db.all("SELECT COUNT(*) AS n, MAX(id) AS last FROM tasks WHERE waiting_for = 'budget'")
    return row["n"], row["last"]


def may_wait_for_connection(db: Db, person: str) -> list[str]:
    """One that is running may be just about to."""
    sql = "SELECT id FROM tasks WHERE {} AND ? IN (principal, on_behalf_of)"
    conditions = ("waiting_for = 'connection'", "ended_ms IS NULL AND status = 'running'")
    return [row["id"] for condition in conditions for row in db.all(sql.format(condition), person)]


def take_slot(db: Db, account: str, task_id: str, slots: int) -> bool:
    """Says whether one was free. Those of tasks that have ended are cleared only when the account looks full."""
    status = "account = ? AND (SELECT status FROM tasks WHERE id = task_id)"

    def count(condition: str) -> int:
        return int(db.all(f"SELECT COUNT(*) AS n FROM task_slots WHERE {condition}", account)[0]["n"])

    if count("account = ?") >= slots:
        if count(f"{status} IN ('queued', 'running')") >= slots:
            return False
        db.run(f"DELETE FROM task_slots WHERE {status} IN ('succeeded', 'failed', 'cancelled')", account)
    db.run("INSERT INTO task_slots (account, task_id) VALUES (?, ?)", account, task_id)
    return True
