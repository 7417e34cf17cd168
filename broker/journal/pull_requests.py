"""The pull requests that the broker has opened. Each belongs to one thread, and has the id of its first task."""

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
