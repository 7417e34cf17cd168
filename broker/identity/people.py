"""The groups that each person last signed in with, for work on their behalf, which carries no token of theirs."""

import orjson

from broker.config.oidc import OidcConfig
from broker.errors import BrokerError
from broker.identity import Caller
from broker.store import Db, Row
from broker.util import clock
from broker.util.jsontext import dumps

PREFIX = "oidc:"
TRUSTED_DAYS = 30


def note(db: Db, caller: Caller, issued_ms: int) -> None:
    """An older token that is still in use does not bring back the groups that it had."""
    db.run(
        "INSERT INTO people (principal, roles, provider_groups, issued_ms) VALUES (?, ?, ?, ?) ON CONFLICT (principal) "
        "DO UPDATE SET roles = excluded.roles, provider_groups = excluded.provider_groups, "
        "issued_ms = excluded.issued_ms WHERE people.issued_ms <= excluded.issued_ms",
        *(caller.principal, dumps(caller.groups), stored_groups(caller), issued_ms),
    )


def find(db: Db, principal: str) -> Row | None:
    return db.one("SELECT * FROM people WHERE principal = ?", principal)


def is_stale(row: Row) -> bool:
    return bool(clock.now_ms() - row["issued_ms"] > TRUSTED_DAYS * 86_400_000)


def groups_of(db: Db, principal: str, oidc: OidcConfig | None) -> list[str]:
    row = find(db, principal)
    if row and is_stale(row):
        detail = f"{principal} has to sign in again, since their groups are over {TRUSTED_DAYS} days old."
        raise BrokerError(403, "sign_in_needed", detail)
    return list(current_roles(row, oidc)) if row else []


def stored_groups(caller: Caller) -> str | None:
    return None if caller.provider_groups is None else dumps(caller.provider_groups)


def provider_groups(row: Row) -> tuple[str, ...] | None:
    return None if row["provider_groups"] is None else tuple(orjson.loads(row["provider_groups"]))


def current_roles(row: Row, oidc: OidcConfig | None) -> tuple[str, ...]:
    """Of a person or a sign-in, by today's mapping. Format 1 kept only the roles, and not the groups behind them."""
    if oidc is None:
        return ()
    groups = provider_groups(row)
    return oidc.still_given(orjson.loads(row["roles"])) if groups is None else oidc.roles_for(groups)
