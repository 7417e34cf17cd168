"""API keys. Only their hashes are stored."""

import re
from typing import Any

from broker.errors import BrokerError
from broker.identity import digest, new_credential
from broker.ledger import audit
from broker.store import Db, Row, Where
from broker.util import clock
from broker.util.ids import new_id

# Last use is kept to the minute, so that a busy key does not cost a write for each request.
LAST_USE_STEP_MS = 60_000

_PRINCIPAL = re.compile(r"(?!(team|role|org|data|label|oidc|local):)\w[\w.@:+-]{0,199}", re.IGNORECASE)
_VALID = "revoked_ms IS NULL AND (expires_ms IS NULL OR expires_ms > ?)"
VALID_IDS = f"SELECT id FROM api_keys WHERE {_VALID}"
NEVER_MS = 2**62


def is_principal(name: str) -> bool:
    return bool(_PRINCIPAL.fullmatch(name))


def create(db: Db, principal: str, *, by: str, lifetime_ms: int | None = None) -> dict[str, Any]:
    if not is_principal(principal):
        detail = f"{principal!r} cannot hold a key. Name a person or an app, such as helpdesk, and not a role."
        raise BrokerError(422, "invalid_principal", detail)
    key_id, key, now = new_id("key"), new_credential("hbk"), clock.now_ms()
    db.run(
        "INSERT INTO api_keys (id, hash, principal, created_ms, expires_ms, lifetime_ms) VALUES (?, ?, ?, ?, ?, ?)",
        *(key_id, digest(key), principal, now, None if lifetime_ms is None else now + lifetime_ms, lifetime_ms),
    )
    audit.record_admin(db, by, "keys.create", key_id, {"principal": principal})
    return _view(_find(db, key_id)) | {"key": key}


def rotate(db: Db, key_id: str, *, by: str, grace_ms: int) -> dict[str, Any]:
    """Makes a key like the old one, which works on for the grace period at most."""
    old = _find(db, key_id)
    if old["revoked_ms"]:
        raise BrokerError(409, "key_revoked", f"{key_id} is revoked. Make a new key for {old['principal']}.")
    # The new one comes first, since a moment with no key would end its holder's grants at connectors.
    made = create(db, old["principal"], by=by, lifetime_ms=old["lifetime_ms"])
    ends_ms = clock.now_ms() + grace_ms
    db.run("UPDATE api_keys SET expires_ms = ? WHERE id = ?", min(ends_ms, old["expires_ms"] or ends_ms), key_id)
    audit.record_admin(db, by, "keys.rotate", key_id, {"replaced_by": made["id"]})
    return made


def revoke(db: Db, key_id: str, *, by: str) -> dict[str, Any]:
    if not _find(db, key_id)["revoked_ms"]:
        db.run("UPDATE api_keys SET revoked_ms = ? WHERE id = ?", clock.now_ms(), key_id)
        audit.record_admin(db, by, "keys.revoke", key_id, {})
    return _view(_find(db, key_id))


def claim_request(db: Db, key_id: str, by: str, idempotency_key: str | None) -> None:
    """Refuses a repeat, which undoes the unit. The first key cannot be shown again, since only its hash is kept."""
    if idempotency_key:
        request_hash = digest(f"{by}\0{idempotency_key}")
        if earlier := db.one("SELECT id FROM api_keys WHERE request_hash = ?", request_hash):
            detail = f"This request has already made the key {earlier['id']}. If you did not get it, rotate it."
            raise BrokerError(409, "already_made", detail, key_id=earlier["id"])
        db.run("UPDATE api_keys SET request_hash = ? WHERE id = ?", request_hash, key_id)


def describe(db: Db, key_id: str) -> dict[str, Any]:
    return _view(_find(db, key_id))


def listing(
    db: Db, principal: str | None = None, after: str | None = None, limit: int = 2**31, search: str | None = None
) -> list[dict[str, Any]]:
    where, text = Where().add("principal = ?", principal).add("id > ?", after), "principal || ' ' || id"
    # LIKE would take _ for a wildcard. SQLite's LOWER knows only ASCII, so the search goes through it too.
    where.add(f"REPLACE(LOWER({text}), LOWER(?), '') <> LOWER({text})", (search or "").strip() or None)
    return [
        _view(row) for row in db.all(f"SELECT * FROM api_keys WHERE {where} ORDER BY id LIMIT ?", *where.params, limit)
    ]


def holder(db: Db, key: str) -> Row | None:
    sql = f"SELECT id, principal FROM api_keys WHERE hash = ? AND {_VALID}"
    return db.one(sql, digest(key), clock.now_ms())


def is_valid(db: Db, key_id: str) -> bool:
    return db.one(f"SELECT id FROM api_keys WHERE id = ? AND {_VALID}", key_id, clock.now_ms()) is not None


def has_lapsed(db: Db, principal: str, since_ms: int) -> bool:
    """Whether someone who had a key at that time has been without one since. A new key does not undo it."""
    until_ms = None
    for row in db.all("SELECT * FROM api_keys WHERE principal = ? ORDER BY created_ms", principal):
        ends_ms = min(row["revoked_ms"] or NEVER_MS, row["expires_ms"] or NEVER_MS)
        if ends_ms > since_ms and row["created_ms"] <= (until_ms or since_ms):
            until_ms = max(until_ms or 0, ends_ms)
    return until_ms is not None and until_ms <= clock.now_ms()


def note_use(db: Db, key_id: str) -> None:
    db.run("UPDATE api_keys SET last_used_ms = ? WHERE id = ?", clock.now_ms(), key_id)


def _find(db: Db, key_id: str) -> Row:
    if key_id.isidentifier() and (row := db.one("SELECT * FROM api_keys WHERE id = ?", key_id)):
        return row
    raise BrokerError(404, "key_not_found", f"There is no key {key_id[:100]!r}. `broker keys list` shows their ids.")


def _view(row: Row) -> dict[str, Any]:
    expired = row["expires_ms"] is not None and row["expires_ms"] <= clock.now_ms()
    status = "revoked" if row["revoked_ms"] else "expired" if expired else "active"
    moments = {name: row[f"{name}_ms"] for name in ("created", "expires", "last_used", "revoked")}
    dates = {f"{name}_at": at_ms and clock.to_iso(at_ms) for name, at_ms in moments.items()}
    return {"id": row["id"], "principal": row["principal"], "status": status, **dates}
