"""Sign-ins of browsers and devices, and their tokens. Only a token's hash is stored."""

from typing import Literal

from broker.config.oidc import OidcConfig
from broker.identity import Caller, digest, keys, new_credential, people
from broker.store import Db, Row, Where, marks
from broker.util import clock
from broker.util.ids import new_id
from broker.util.jsontext import dumps

Purpose = Literal["cookie", "link", "access", "refresh", "hook"]

TOKEN_PREFIX = "hbt"
LIFETIME_MS = 12 * 3_600_000


def create(db: Db, caller: Caller, lifetime_ms: int = LIFETIME_MS, *, is_link: bool = False) -> str:
    """Returns a browser's cookie, or the code of a link that gives one."""
    expires_ms = clock.now_ms() + lifetime_ms
    sign_in_id = start(db, caller, "link" if is_link else "console", expires_ms)
    return issue(db, sign_in_id, "link" if is_link else "cookie", expires_ms)


def start(db: Db, caller: Caller, client: str, expires_ms: int) -> str:
    """Returns the id of a sign-in that has no tokens yet."""
    sign_in_id, now = new_id("signin"), clock.now_ms()
    db.run("DELETE FROM sign_ins WHERE expires_ms <= ?", now)
    row = {
        "id": sign_in_id,
        "client": client,
        "principal": caller.principal,
        "roles": dumps(caller.groups),
        "provider_groups": people.stored_groups(caller),
        "key_id": caller.key_id,
        "team": caller.team,
        "created_ms": now,
        "expires_ms": expires_ms,
    }
    db.run(f"INSERT INTO sign_ins ({', '.join(row)}) VALUES ({marks(list(row))})", *row.values())
    return sign_in_id


def issue(db: Db, sign_in_id: str, purpose: Purpose, expires_ms: int, token: str | None = None) -> str:
    token = token or new_credential(TOKEN_PREFIX)
    db.run("DELETE FROM sign_in_tokens WHERE expires_ms <= ?", clock.now_ms())
    db.run(
        "INSERT INTO sign_in_tokens (hash, sign_in_id, purpose, expires_ms) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (hash) DO UPDATE SET expires_ms = excluded.expires_ms",
        *(digest(token), sign_in_id, purpose, expires_ms),
    )
    return token


def shorten(db: Db, token: str, expires_ms: int) -> None:
    sql = "UPDATE sign_in_tokens SET expires_ms = ? WHERE hash = ? AND expires_ms > ?"
    db.run(sql, expires_ms, digest(token), expires_ms)


def renew(db: Db, sign_in_id: str, caller: Caller) -> None:
    """With the groups that the identity provider has just given."""
    sql = "UPDATE sign_ins SET roles = ?, provider_groups = ?, renewed_ms = ? WHERE id = ?"
    db.run(sql, dumps(caller.groups), people.stored_groups(caller), clock.now_ms(), sign_in_id)


def extend(db: Db, sign_in_id: str, expires_ms: int) -> None:
    db.run("UPDATE sign_ins SET expires_ms = ? WHERE id = ?", expires_ms, sign_in_id)


def keep_provider_token(db: Db, sign_in_id: str, encrypted: str | None) -> None:
    db.run("UPDATE sign_ins SET provider_token = ? WHERE id = ?", encrypted, sign_in_id)


def holder(db: Db, token: str, purpose: Purpose, oidc: OidcConfig | None) -> Caller | None:
    """With the roles that their groups give now. A sign-in ends with the key or the provider that opened it."""
    row = db.one(
        "SELECT s.id, principal, roles, provider_groups, key_id, team, s.expires_ms, "
        "t.expires_ms AS token_expires_ms FROM sign_in_tokens t JOIN sign_ins s ON s.id = t.sign_in_id "
        "WHERE hash = ? AND purpose = ?",
        *(digest(token), purpose),
    )
    if row is None or (expires_ms := min(row["expires_ms"], row["token_expires_ms"])) <= clock.now_ms():
        return None
    if row["key_id"] and not keys.is_valid(db, row["key_id"]):
        return None
    if oidc is None and row["principal"].startswith(people.PREFIX):
        return None
    roles, provider_groups = people.current_roles(row, oidc), people.provider_groups(row)
    return Caller(row["principal"], roles, row["key_id"], expires_ms, row["id"], provider_groups, row["team"])


def owner_of(db: Db, token: str) -> Row | None:
    """The sign-in of a token that is good for anything but a hook."""
    sql = "SELECT sign_in_id FROM sign_in_tokens WHERE hash = ? AND purpose <> 'hook'"
    return find(db, row["sign_in_id"]) if (row := db.one(sql, digest(token))) else None


def find(db: Db, sign_in_id: str) -> Row | None:
    return db.one("SELECT * FROM sign_ins WHERE id = ? AND expires_ms > ?", sign_in_id, clock.now_ms())


def listing(db: Db, principal: str | None, after: str | None = None, limit: int = 1000) -> list[Row]:
    where = Where().add("principal = ?", principal).add("id > ?", after).add("expires_ms > ?", clock.now_ms())
    where.add(f"key_id IS NULL OR key_id IN ({keys.VALID_IDS})", clock.now_ms())
    return db.all(f"SELECT * FROM sign_ins WHERE {where} ORDER BY id LIMIT ?", *where.params, limit)


def end(db: Db, sign_in_id: str) -> None:
    db.run("DELETE FROM sign_in_tokens WHERE sign_in_id = ?", sign_in_id)
    db.run("DELETE FROM sign_ins WHERE id = ?", sign_in_id)
