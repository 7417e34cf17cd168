"""API keys. Only their hashes are stored."""

import re
from typing import Any

from broker import clock
from broker.errors import BrokerError
from broker.identity import Caller, digest, new_credential
from broker.ids import new_id
from broker.ledger import audit
from broker.store import Db

_PRINCIPAL = re.compile(r"(?!(team|role|org|label|oidc):)\w[\w.@:+-]{0,199}", re.IGNORECASE)


def create(db: Db, principal: str, *, by: str) -> dict[str, str]:
    if not _PRINCIPAL.fullmatch(principal):
        detail = f"{principal!r} cannot hold a key. Name a person or an app, such as helpdesk, and not a role."
        raise BrokerError(422, "invalid_principal", detail)
    key_id, key = new_id("key"), new_credential("hbk")
    db.run(
        "INSERT INTO api_keys (id, hash, principal, created_ms) VALUES (?, ?, ?, ?)",
        key_id,
        digest(key),
        principal,
        clock.now_ms(),
    )
    audit.record_admin(db, by, "keys.create", key_id, {"principal": principal})
    return {"id": key_id, "principal": principal, "key": key}


def revoke(db: Db, key_id: str, *, by: str) -> None:
    if not db.run("UPDATE api_keys SET revoked_ms = COALESCE(revoked_ms, ?) WHERE id = ?", clock.now_ms(), key_id):
        raise BrokerError(404, "key_not_found", f"There is no key {key_id!r}. `broker keys list` shows their ids.")
    audit.record_admin(db, by, "keys.revoke", key_id, {})


def listing(db: Db) -> list[dict[str, Any]]:
    return [
        {
            "id": row["id"],
            "principal": row["principal"],
            "created_at": clock.to_iso(row["created_ms"]),
            "revoked_at": row["revoked_ms"] and clock.to_iso(row["revoked_ms"]),
        }
        for row in db.all("SELECT id, principal, created_ms, revoked_ms FROM api_keys ORDER BY id")
    ]


def holder(db: Db, key: str) -> Caller | None:
    row = db.one("SELECT principal FROM api_keys WHERE hash = ? AND revoked_ms IS NULL", digest(key))
    return Caller(row["principal"]) if row else None
