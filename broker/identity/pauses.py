"""Pauses: the subjects whose model and tool calls are stopped. Each node keeps a copy, which costs a call nothing."""

import logging

from broker.errors import BrokerError
from broker.store import Db, Row, Store
from broker.util import clock

log = logging.getLogger(__name__)

CHANGED = "pauses"
# A notice can be lost.
RECHECK_S = 2


class Paused(BrokerError):
    """The work is covered by a pause."""

    def __init__(self, subject: str, reason: str) -> None:
        whose = "all work" if subject == "*" else f"the work of {subject}"
        detail = f"An admin has paused {whose}{f' ({reason})' if reason else ''}. It can go on after `broker unpause`."
        # After any other status, some agent keeps trying for minutes.
        super().__init__(402, "paused", detail, subject=subject)


def add(db: Db, subject: str, by: str, reason: str) -> None:
    db.run(
        "INSERT INTO pauses (subject, paused_by, reason, at_ms) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (subject) DO UPDATE SET paused_by = excluded.paused_by, reason = excluded.reason",
        *(subject, by, reason, clock.now_ms()),
    )
    db.announce(CHANGED)


def remove(db: Db, subject: str) -> bool:
    db.announce(CHANGED)
    return bool(db.run("DELETE FROM pauses WHERE subject = ?", subject))


def exists(db: Db, subject: str) -> bool:
    return db.one("SELECT 1 AS found FROM pauses WHERE subject = ?", subject) is not None


def in_force(db: Db) -> list[Row]:
    return db.all("SELECT * FROM pauses ORDER BY subject")


async def refresh(store: Store, copy: dict[str, str]) -> list[Row]:
    rows = await store.read(in_force)
    copy.clear()
    copy.update({row["subject"]: row["reason"] for row in rows})
    return rows


async def keep_current(store: Store, copy: dict[str, str]) -> None:
    with store.watch(CHANGED) as changed:
        while True:
            try:
                await refresh(store, copy)
            except Exception:
                log.exception("the pauses will be read again")
            await changed.next(RECHECK_S)
