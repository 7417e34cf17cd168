"""Uploaded archives, kept beside the journal in small parts, so that no commit and no read has to hold a whole one.

An archive is *loose* while no task needs it: until its task is accepted, and once that has been erased.
"""

from collections.abc import Iterator
from itertools import count

from broker.errors import BrokerError
from broker.executor import Json
from broker.store import Db, Store
from broker.util import clock

PART_CHARS = 2**18
PARTS_TO_A_CHECKPOINT = 8
UPLOAD_TIMEOUT_MS = 3_600_000


def stand_in(encoded: str) -> Json:
    """What the request has in the journal, in place of its archive."""
    return {"base64_chars": len(encoded)}


async def upload(store: Store, task_id: str, encoded: str) -> None:
    """Each part has a commit of its own, which other tasks' writes can share without waiting long."""
    await store.write(let_go, task_id, UPLOAD_TIMEOUT_MS)
    for number, start in enumerate(range(0, len(encoded), PART_CHARS)):
        await store.write(_add_part, task_id, number, encoded[start : start + PART_CHARS])
        if (number + 1) % PARTS_TO_A_CHECKPOINT == 0:
            await store.checkpoint()


def keep(db: Db, task_id: str) -> None:
    """In the unit that accepts the task."""
    if not db.run("DELETE FROM loose_archives WHERE task_id = ? AND due_ms > ?", task_id, clock.now_ms()):
        raise BrokerError(503, "upload_expired", "Storing the archive took too long. Submit it again.", retry_after_s=5)


def parts(db: Db, task_id: str) -> Iterator[str]:
    """The archive's base64, as it was sent."""
    for number in count():
        row = db.one("SELECT content FROM archive_parts WHERE task_id = ? AND number = ?", task_id, number)
        if row is None:
            return
        yield row["content"]


def let_go(db: Db, task_id: str, in_ms: int = 0) -> None:
    db.run(
        "INSERT INTO loose_archives (task_id, due_ms) VALUES (?, ?) "
        "ON CONFLICT (task_id) DO UPDATE SET due_ms = excluded.due_ms",
        task_id,
        clock.now_ms() + in_ms,
    )


def let_go_if_any(db: Db, task_id: str) -> None:
    if db.one("SELECT number FROM archive_parts WHERE task_id = ? LIMIT 1", task_id):
        let_go(db, task_id)


async def remove_loose(store: Store) -> None:
    while await store.write(_remove_a_part):
        pass


def _add_part(db: Db, task_id: str, number: int, content: str) -> None:
    db.run("INSERT INTO archive_parts (task_id, number, content) VALUES (?, ?, ?)", task_id, number, content)


def _remove_a_part(db: Db) -> bool:
    """Says whether there may be more."""
    due = db.one("SELECT task_id FROM loose_archives WHERE due_ms <= ? LIMIT 1", clock.now_ms())
    if due is None:
        return False
    last = "SELECT MAX(number) FROM archive_parts WHERE task_id = ?"
    if not db.run(f"DELETE FROM archive_parts WHERE task_id = ? AND number = ({last})", due["task_id"], due["task_id"]):
        db.run("DELETE FROM loose_archives WHERE task_id = ?", due["task_id"])
    return True
