"""People's accounts at other services. A person names theirs in the console, and proves it by posting a code."""

import secrets

from broker.identity import Caller, digest
from broker.ledger import audit
from broker.store import Db, Row
from broker.util import clock

CODE_LIFETIME_MS = 3_600_000


def begin(db: Db, service: str, caller: Caller, team: str | None, name: str) -> str:
    """Returns the code. Only the account of this name can use it, so it does no harm where others read it."""
    code = secrets.token_hex(8)
    remove(db, service, caller.principal, by=caller.principal)
    db.run(
        "INSERT INTO linked_accounts (service, principal, team, name, code_hash, at_ms) VALUES (?, ?, ?, ?, ?, ?)",
        *(service, caller.principal, team, name.lower(), digest(code), clock.now_ms()),
    )
    return code


def confirm(db: Db, service: str, code: str, name: str, account_id: str) -> bool:
    sql = "SELECT principal FROM linked_accounts WHERE service = ? AND code_hash = ? AND name = ? AND at_ms > ?"
    if not (row := db.one(sql, service, digest(code), name.lower(), clock.now_ms() - CODE_LIFETIME_MS)):
        return False
    if earlier := owner(db, service, account_id):
        remove(db, service, earlier["principal"], by=row["principal"])
    db.run(
        "UPDATE linked_accounts SET account_id = ?, code_hash = NULL, at_ms = ? WHERE service = ? AND principal = ?",
        *(account_id, clock.now_ms(), service, row["principal"]),
    )
    audit.record_admin(db, row["principal"], "accounts.link", service, {"name": name, "account_id": account_id})
    return True


def owner(db: Db, service: str, account_id: str) -> Row | None:
    return db.one("SELECT * FROM linked_accounts WHERE service = ? AND account_id = ?", service, account_id)


def of_person(db: Db, principal: str) -> dict[str, Row]:
    return {row["service"]: row for row in db.all("SELECT * FROM linked_accounts WHERE principal = ?", principal)}


def remove(db: Db, service: str, principal: str, *, by: str) -> None:
    sql = "DELETE FROM linked_accounts WHERE service = ? AND principal = ? RETURNING account_id"
    if (row := db.one(sql, service, principal)) and row["account_id"]:
        audit.record_admin(db, by, "accounts.unlink", service, {"principal": principal})
