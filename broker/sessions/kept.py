"""Replies that wait for an approval. An identical retry gets the same one, and is not billed again."""

import hashlib
from typing import NamedTuple

from broker.executor import Json
from broker.providers.request import ModelRequest
from broker.store import IN_DOUBT, Db, Store
from broker.util import clock
from broker.util.jsontext import dumps, encode, loads

KEPT = "kept_reply"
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
    """Of its values. Its bytes differ by whether something has had to read them."""
    body = {name: value for name, value in request.body.items() if name not in NOT_COMPARED}
    return hashlib.sha256(encode([request.format.api, body], sort_keys=True)).hexdigest()


class KeptReplies:
    """Finds the reply that a request is a retry for. It knows who has one, so that other calls need no read."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._owners: dict[str, object] = {}
        """Each with a mark that changes whenever it gets another."""
        self._is_current = False
        store.subscribe(KEPT, lambda owner: self._owners.update({owner: object()}))
        store.subscribe(IN_DOUBT, lambda _: setattr(self, "_is_current", False))

    async def find(self, owner: str, request: ModelRequest) -> Kept | None:
        if not self._is_current:
            rows = await self.store.read(lambda db: db.all("SELECT DISTINCT owner FROM kept_replies"))
            self._owners.update({row["owner"]: object() for row in rows})
            self._is_current = True
        if (mark := self._owners.get(owner)) is None:
            return None
        hashes = await self.store.read(_hashes, owner)
        if not hashes and self._owners.get(owner) is mark:
            del self._owners[owner]
        if not hashes or (key := Key(owner, hash_of(request))).request_hash not in hashes:
            return None
        kept = await self.store.read(_read, key)
        return kept if kept and (kept.events or not request.is_streamed) else None


def _hashes(db: Db, owner: str) -> list[str]:
    rows = db.all("SELECT request_hash FROM kept_replies WHERE owner = ? AND expires_ms > ?", owner, clock.now_ms())
    return [row["request_hash"] for row in rows]


def _read(db: Db, key: Key) -> Kept | None:
    row = db.one("SELECT reply, events FROM kept_replies WHERE owner = ? AND request_hash = ?", *key)
    return Kept(loads(row["reply"]), row["events"].encode()) if row else None


def keep(db: Db, key: Key, holder: str, kept: Kept, expires_ms: int) -> None:
    drop(db, key)
    db.announce(KEPT, key.owner)
    db.run(
        "INSERT INTO kept_replies (owner, request_hash, holder, expires_ms, reply, events) VALUES (?, ?, ?, ?, ?, ?)",
        *(*key, holder, expires_ms, dumps(kept.reply), kept.events.decode(errors="replace").replace("\0", "")),
    )


def holder_of(db: Db, key: Key) -> str | None:
    row = db.one("SELECT holder FROM kept_replies WHERE owner = ? AND request_hash = ?", *key)
    return row["holder"] if row else None


def drop(db: Db, key: Key) -> None:
    db.run("DELETE FROM kept_replies WHERE owner = ? AND request_hash = ?", *key)
