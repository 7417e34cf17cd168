"""Messages to the outside, written in the same transaction as what they tell of, and kept until delivered."""

import base64
import secrets
from collections import Counter
from collections.abc import Mapping

from broker.executor import Json
from broker.store import Db, Row, marks
from broker.util import clock
from broker.util.ids import new_id
from broker.util.jsontext import dumps
from broker.util.redaction import redact, redact_json

POSTED = "outbox"
TASK_TARGET = "task:"
SLACK_TARGET = "slack:"
RETRY_AFTER_S = (1, 5, 30, 120, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)
# If its sender dies, a message is due again after this long.
LEASE_MS = 30_000
KEEP_FAILED_MS = 30 * 86_400_000
# So that one slow receiver cannot hold up the others.
MAX_PER_TARGET = 8


def add(db: Db, target: str, topic: str, data: Json) -> None:
    now = clock.now_ms()
    db.run(
        "INSERT INTO outbox (id, target, topic, data, created_ms, due_ms) VALUES (?, ?, ?, ?, ?, ?)",
        *(new_id("msg"), target, topic, redact_json(dumps(data)), now, now),
    )
    db.announce(POSTED)


def due(db: Db, sending: Mapping[str, int], limit: int) -> list[Row]:
    busy = ["", *(target for target, count in sending.items() if count >= MAX_PER_TARGET)]
    sql = f"SELECT * FROM outbox WHERE due_ms <= ? AND target NOT IN ({marks(busy)}) ORDER BY due_ms LIMIT ?"
    return db.all(sql, clock.now_ms(), *busy, limit)


def claim(db: Db, sending: Mapping[str, int], limit: int) -> list[Row]:
    claimed, counts = [], Counter(sending)
    for row in due(db, sending, limit):
        counts[row["target"]] += 1
        if counts[row["target"]] <= MAX_PER_TARGET:
            db.run("UPDATE outbox SET due_ms = ? WHERE id = ?", clock.now_ms() + LEASE_MS, row["id"])
            claimed.append(row)
    return claimed


def delivered(db: Db, message_id: str) -> None:
    db.run("DELETE FROM outbox WHERE id = ?", message_id)


def is_last_try(message: Row) -> bool:
    return bool(message["attempts"] >= len(RETRY_AFTER_S))


def failed(db: Db, message: Row, error: str, *, for_good: bool) -> None:
    now = clock.now_ms()
    due_ms = None if for_good else now + 1000 * RETRY_AFTER_S[message["attempts"]]
    sql = "UPDATE outbox SET attempts = attempts + 1, due_ms = ?, last_error = ? WHERE id = ?"
    db.run(sql, due_ms, redact(error), message["id"])
    if due_ms is None:
        db.run("DELETE FROM outbox WHERE due_ms IS NULL AND created_ms < ?", now - KEEP_FAILED_MS)


def secret_of(db: Db, principal: str, *, renew: bool = False) -> str:
    """Each principal has their own, so that one app cannot sign messages to another."""
    if renew:
        db.run("DELETE FROM webhook_secrets WHERE principal = ?", principal)
    if row := db.one("SELECT secret FROM webhook_secrets WHERE principal = ?", principal):
        return str(row["secret"])
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(33)).decode()
    db.run("INSERT INTO webhook_secrets (principal, secret) VALUES (?, ?)", principal, secret)
    return secret
