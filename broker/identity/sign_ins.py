"""Console sign-ins and one-time sign-in links. Only their hashes are stored."""

import orjson

from broker.identity import Caller, digest, new_credential
from broker.store import Db, Row
from broker.util import clock
from broker.util.jsontext import dumps

LIFETIME_MS = 12 * 3_600_000


def create(db: Db, caller: Caller, lifetime_ms: int = LIFETIME_MS, *, is_link: bool = False) -> str:
    token, now = new_credential("hbt"), clock.now_ms()
    db.run("DELETE FROM sessions WHERE expires_ms <= ?", now)
    db.run(
        "INSERT INTO sessions (hash, is_link, principal, roles, key_id, expires_ms) VALUES (?, ?, ?, ?, ?, ?)",
        *(digest(token), int(is_link), caller.principal, dumps(caller.groups), caller.key_id, now + lifetime_ms),
    )
    return token


def holder(db: Db, token: str) -> Caller | None:
    return _caller(db.one("SELECT * FROM sessions WHERE hash = ? AND is_link = 0", digest(token)))


def has_link(db: Db, code: str) -> bool:
    """So that a stranger's made-up code costs no write."""
    return db.one("SELECT hash FROM sessions WHERE hash = ? AND is_link = 1", digest(code)) is not None


def use_link(db: Db, code: str) -> Caller | None:
    return _caller(db.one("DELETE FROM sessions WHERE hash = ? AND is_link = 1 RETURNING *", digest(code)))


def end(db: Db, token: str) -> None:
    db.run("DELETE FROM sessions WHERE hash = ?", digest(token))


def _caller(row: Row | None) -> Caller | None:
    if row is None or row["expires_ms"] <= clock.now_ms():
        return None
    return Caller(row["principal"], tuple(orjson.loads(row["roles"])), row["key_id"], row["expires_ms"])
