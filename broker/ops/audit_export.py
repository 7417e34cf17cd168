"""Pushes the audit log to an OTLP collector, from a stored position, so that an outage or a crash loses nothing."""

import asyncio
import logging
import os
from collections.abc import Callable
from importlib import import_module

from broker.identity import leases
from broker.store import Db, Row, Store

log = logging.getLogger(__name__)

INTERVAL_S = 1
RETRY_S = 10
ROWS_AT_ONCE = 500
# A collector refuses a request that is too large, which would hold up all that follows.
MAX_FIELD_CHARS = 65_536
MAX_BATCH_CHARS = 2**20
_COLUMNS = "seq, hash, at_ms, type, principal, team, task_id, session, action, object, effect, rule, policy"
_UNSENT = "FROM audit WHERE seq > (SELECT seq FROM audit_exported) ORDER BY seq"


async def keep_exporting(store: Store) -> None:
    """An endpoint for traces does not turn this on, since the rows hold tools' arguments."""
    if os.getenv("OTEL_LOGS_EXPORTER") != "otlp":
        return
    exporter = (await asyncio.to_thread(import_module, "broker.telemetry.audit_logs")).AuditExporter()
    while True:
        try:
            while await store.read(_is_behind) and await _send_batch(store, exporter.send):
                pass
            await asyncio.sleep(INTERVAL_S)
        except Exception as error:
            log.error("the audit log will be exported later", extra={"error": repr(error)})
            await asyncio.sleep(RETRY_S)


async def _send_batch(store: Store, send: Callable[[list[Row]], bool]) -> bool:
    """Says whether it was a full one."""
    async with leases.held(store, "audit export"):
        if rows := await store.report(_next_batch):
            if not await asyncio.to_thread(send, rows):
                raise ConnectionError("the collector did not take it")
            await store.write(_advance, rows[-1]["seq"])
    return len(rows) == ROWS_AT_ONCE or sum(map(_size, rows)) > MAX_BATCH_CHARS


def _is_behind(db: Db) -> bool:
    return db.one(f"SELECT seq {_UNSENT} LIMIT 1") is not None


def _size(row: Row) -> int:
    return len(row["detail"]) + len(row["facts"])


def _next_batch(db: Db) -> list[Row]:
    texts = ", ".join(f"substr({name}, 1, {MAX_FIELD_CHARS}) AS {name}" for name in ("detail", "facts"))
    rows, size = db.all(f"SELECT {_COLUMNS}, {texts} {_UNSENT} LIMIT ?", ROWS_AT_ONCE), 0
    for count, row in enumerate(rows, 1):
        if (size := size + _size(row)) > MAX_BATCH_CHARS:
            return rows[:count]
    return rows


def _advance(db: Db, seq: int) -> None:
    db.run("UPDATE audit_exported SET seq = ? WHERE seq < ?", seq, seq)
