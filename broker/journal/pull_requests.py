"""The pull requests that the broker has opened. Each belongs to one thread, and has the id of its first task."""

from broker.journal import tasks
from broker.store import Db, Row
from broker.util import clock

ASK_EVERY_MS = 3_600_000


def find(db: Db, pull_id: str) -> Row | None:
    return db.one("SELECT * FROM pull_requests WHERE id = ?", pull_id)


def numbered(db: Db, forge: str, repo: str, number: int) -> Row | None:
    return db.one("SELECT * FROM pull_requests WHERE forge = ? AND repo = ? AND number = ?", forge, repo, number)


def at_commit(db: Db, forge: str, repo: str, commit: str) -> Row | None:
    return db.one("SELECT * FROM pull_requests WHERE head = ? AND forge = ? AND repo = ?", commit, forge, repo)


def tasks_of(db: Db, pull_id: str) -> list[Row]:
    """Oldest first, each with what it has `spent`."""
    sql = "SELECT tasks.*, spent FROM tasks LEFT JOIN balances ON account = id WHERE pull_request_id = ? ORDER BY id"
    return db.all(sql, pull_id)


def note_start(db: Db, forge: str, repo: str, number: int, principal: str, idempotency_key: str) -> None:
    db.run(
        "INSERT INTO issue_tasks (forge, repo, number, principal, idempotency_key) VALUES (?, ?, ?, ?, ?) "
        "ON CONFLICT (forge, repo, number) DO UPDATE "
        "SET principal = excluded.principal, idempotency_key = excluded.idempotency_key",
        *(forge, repo, number, principal, idempotency_key),
    )


def tasks_of_issue(db: Db, forge: str, repo: str, number: int) -> list[Row]:
    """Those of the latest pull request that the issue has asked for, whether or not that has been opened."""
    noted = db.one("SELECT * FROM issue_tasks WHERE forge = ? AND repo = ? AND number = ?", forge, repo, number)
    first = tasks.by_idempotency_key(db, noted["principal"], noted["idempotency_key"]) if noted else None
    return tasks_of(db, first["id"]) if first else []


def add(db: Db, pull_id: str, task_id: str, forge: str, repo: str, number: int, url: str, head: str) -> None:
    db.run(
        "INSERT INTO pull_requests (id, task_id, forge, repo, number, url, head, state, ask_ms) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, 'open', ?)",
        *(pull_id, task_id, forge, repo, number, url, head, clock.now_ms() + ASK_EVERY_MS),
    )


def set_head(db: Db, pull_id: str, head: str) -> None:
    db.run("UPDATE pull_requests SET head = ? WHERE id = ?", head, pull_id)


def set_state(db: Db, pull_id: str, state: str) -> None:
    ask_ms = clock.now_ms() + ASK_EVERY_MS if state == "open" else None
    db.run("UPDATE pull_requests SET state = ?, ask_ms = ? WHERE id = ?", state, ask_ms, pull_id)


def take_due(db: Db, limit: int) -> list[Row]:
    """Those that have not been asked about for a while, for a forge that sends no events or has lost one."""
    due = db.all("SELECT * FROM pull_requests WHERE ask_ms <= ? LIMIT ?", clock.now_ms(), limit)
    for row in due:
        set_state(db, row["id"], row["state"])
    return due
