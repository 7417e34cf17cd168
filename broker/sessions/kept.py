"""Replies that wait for an approval. An identical retry gets the same one, and is not billed again."""

import hashlib
from typing import NamedTuple

from orjson import Fragment

from broker.executor import Json
from broker.providers.request import ModelRequest
from broker.store import Db
from broker.util import clock
from broker.util.jsontext import dumps, encode, loads

# Claude Code repeats a stream that was cut as a plain call.
NOT_COMPARED = ("stream", "stream_options")


class Key(NamedTuple):
    """Whose request it was, and a hash of it."""

    owner: str
    request_hash: str


class Kept(NamedTuple):
    """A settled reply and, if it was streamed, all its events."""

    reply: Json
    events: bytes


def hash_of(request: ModelRequest) -> str:
    body = {name: value for name, value in request.outline.items() if name not in NOT_COMPARED}
    body |= {name: Fragment(data) for name, data in request.bulk.items()}
    return hashlib.sha256(encode([request.format.api, body], sort_keys=True)).hexdigest()


def find(db: Db, owner: str, request: ModelRequest) -> Kept | None:
    """The request is hashed only if its owner has a reply waiting."""
    waiting = "FROM kept_replies WHERE owner = ? AND expires_ms > ?"
    if not db.one(f"SELECT 1 AS found {waiting} LIMIT 1", owner, now := clock.now_ms()):
        return None
    row = db.one(f"SELECT reply, events {waiting} AND request_hash = ?", owner, now, hash_of(request))
    if row is None or (request.is_streamed and not row["events"]):
        return None
    return Kept(loads(row["reply"]), row["events"].encode())


def keep(db: Db, key: Key, holder: str, kept: Kept, expires_ms: int) -> None:
    drop(db, key)
    db.run(
        "INSERT INTO kept_replies (owner, request_hash, holder, expires_ms, reply, events) VALUES (?, ?, ?, ?, ?, ?)",
        *(*key, holder, expires_ms, dumps(kept.reply), kept.events.decode(errors="replace").replace("\0", "")),
    )


def holder_of(db: Db, key: Key) -> str | None:
    row = db.one("SELECT holder FROM kept_replies WHERE owner = ? AND request_hash = ?", *key)
    return row["holder"] if row else None


def drop(db: Db, key: Key) -> None:
    db.run("DELETE FROM kept_replies WHERE owner = ? AND request_hash = ?", *key)
