"""Uploaded archives, kept beside the journal in small parts, so that no commit and no read has to hold a whole one.

An archive is *loose* while no task needs it: until its task is accepted, and once that has been erased.
"""

import hashlib
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from broker.errors import BrokerError
from broker.executor import Json
from broker.store import Db, Store
from broker.util import clock
from broker.util.jsontext import encode

PART_CHARS = 2**18
PARTS_TO_A_CHECKPOINT = 8
UPLOAD_TIMEOUT_MS = 3_600_000


class Upload(NamedTuple):
    """An archive's base64 on its way in."""

    marker: str
    """What the request has as its archive."""
    chars: int
    parts: Callable[[], Iterator[str]]

    @staticmethod
    def of(encoded: str) -> "Upload":
        starts = range(0, len(encoded), PART_CHARS)
        return Upload(encoded, len(encoded), lambda: (encoded[start : start + PART_CHARS] for start in starts))


def stand_in(archive: Upload) -> Json:
    """What the request has in the journal, in place of its archive."""
    return {"base64_chars": archive.chars}


def digest(encoded_request: bytes, archive: Upload | None) -> str:
    """The hash that the request would have with the whole archive in place of its marker."""
    if archive is None or archive.chars == len(archive.marker):
        return hashlib.sha256(encoded_request).hexdigest()
    before, marker, after = encoded_request.partition(archive.marker.encode())
    hashed = hashlib.sha256(before)
    for part in archive.parts() if marker else ():
        hashed.update(encode(part)[1:-1])
    hashed.update(after)
    return hashed.hexdigest()


async def upload(store: Store, task_id: str, archive: Upload) -> None:
    """Each part has a commit of its own, which other tasks' writes can share without waiting long."""
    await store.write(let_go, task_id, UPLOAD_TIMEOUT_MS)
    for number, part in enumerate(archive.parts()):
        await store.write(_add_part, task_id, number, part)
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
