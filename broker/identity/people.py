"""The groups that each person last signed in with, for work on their behalf, which carries no token of theirs."""

import orjson

from broker.errors import BrokerError
from broker.identity import Caller
from broker.store import Db
from broker.util import clock
from broker.util.jsontext import dumps

PREFIX = "oidc:"
TRUSTED_DAYS = 30


def note(db: Db, caller: Caller, issued_ms: int) -> None:
    """An older token that is still in use does not bring back the groups that it had."""
    db.run(
        "INSERT INTO people (principal, roles, issued_ms) VALUES (?, ?, ?) ON CONFLICT (principal) "
        "DO UPDATE SET roles = excluded.roles, issued_ms = excluded.issued_ms "
        "WHERE people.issued_ms <= excluded.issued_ms",
        *(caller.principal, dumps(caller.groups), issued_ms),
    )


def groups_of(db: Db, principal: str) -> list[str]:
    row = db.one("SELECT roles, issued_ms FROM people WHERE principal = ?", principal)
    if row and clock.now_ms() - row["issued_ms"] > TRUSTED_DAYS * 86_400_000:
        detail = f"{principal} has to sign in again, since their groups are over {TRUSTED_DAYS} days old."
        raise BrokerError(403, "sign_in_needed", detail)
    return list(orjson.loads(row["roles"])) if row else []
