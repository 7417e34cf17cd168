"""A batch of writes that outlives its connection.

Units change things in memory too, so they cannot be run twice. Their statements can: a new transaction that gives each
the answer it had before is where the lost one was, and the units go on without knowing. If any answer differs, another
writer has come between, and the batch fails.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any

from broker.store import postgres_notices
from broker.store.db import Batch, Db, Row, T, Unit
from broker.store.postgres_db import OUTAGES, PostgresDb
from broker.util.ids import new_id

log = logging.getLogger(__name__)

WRITE_LOCK = 0x62726F6B6572
BEGIN = f"BEGIN; SELECT pg_advisory_xact_lock({WRITE_LOCK})"
# Sooner than other work tries again, so as to be first to the lock.
RECONNECT_S = 0.02

Step = tuple[Callable[[], Any], Any]
"""Something that was sent, and its answer."""


class ResumableBatch(Db):
    """Stands between one batch's units and a connection whose transaction has begun. It resumes once at most."""

    outage = OUTAGES

    def __init__(self, db: PostgresDb, node: str, timeout_s: Callable[[], float]) -> None:
        super().__init__()
        self.db, self.cache = db, db.cache
        self._node, self._timeout_s, self._began_at = node, timeout_s, time.monotonic()
        self._steps: list[Step] = []
        self._can_resume = True
        self._loss: Exception | None = None

    def commit(self, units: Sequence[Unit]) -> Batch:
        batch, batch_id = self.apply(units), new_id("batch")
        if self._loss:
            raise self._loss
        # A batch that has changed nothing leaves no mark, and so has no disk to wait for.
        mark = (
            f"INSERT INTO last_commits SELECT '{self._node}', '{batch_id}' "
            "WHERE txid_current_if_assigned() IS NOT NULL ON CONFLICT (node) DO UPDATE SET batch = excluded.batch"
        )
        ending = (*postgres_notices.statements(self.db.connection, self._node, batch.notices), mark, "COMMIT")
        try:
            self.db.script(*ending)
        except OUTAGES:
            if not self._begin_again():
                raise
            # The lock is ours, so the lost transaction is over, one way or the other.
            if self.db.one("SELECT 1 FROM last_commits WHERE node = ? AND batch = ?", self._node, batch_id):
                self.db.script("ROLLBACK")
            elif self._replay():
                self.db.script(*ending)
            else:
                raise
        return batch

    def run(self, sql: str, *params: Any) -> int:
        return self._send(lambda: self.db.run(sql, *params))

    def all(self, sql: str, *params: Any) -> list[Row]:
        return self._send(lambda: self.db.all(sql, *params))

    def many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        kept = [tuple(row) for row in rows]
        self._send(lambda: self.db.many(sql, kept))

    def savepoint(self, sql: str) -> None:
        self._send(lambda: self.db.savepoint(sql))

    def be_patient(self) -> None:
        self._send(self.db.be_patient)

    def check_integrity(self) -> None:
        self._send(self.db.check_integrity)

    def scan(self, sql: str, page: int) -> Iterator[list[Row]]:
        self._can_resume = False
        return self.db.scan(sql, page)

    def _send(self, action: Callable[[], T]) -> T:
        # Even if a unit swallows the error, half of a replay must never be committed.
        if self._loss:
            raise self._loss
        try:
            answer = action()
        except OUTAGES as loss:
            if not (self._begin_again() and self._replay()):
                self._loss = loss
                raise
            return action()
        except Exception:
            # A refusal is not among the steps, so a replay would not check it.
            self._can_resume = False
            raise
        self._steps.append((action, copy(answer)))
        return answer

    def _begin_again(self) -> bool:
        could_resume, self._can_resume = self._can_resume, False
        if not (could_resume and self.db.connection.broken):
            return False
        log.warning("a write has lost its connection, and waits for the database")
        while time.monotonic() - self._began_at < self._timeout_s():
            self.db.connection.close()
            try:
                self.db.connect()
                self.db.script(BEGIN)
            except OUTAGES:
                time.sleep(RECONNECT_S)
            else:
                return True
        return False

    def _replay(self) -> bool:
        try:
            return all(action() == answer for action, answer in self._steps)
        except Exception as error:
            log.warning("a write cannot be repeated", extra={"error": type(error).__name__})
            return False
