"""The way into the console for whoever runs the broker, before any key exists."""

from broker.identity import Caller, keys, sign_ins
from broker.ledger import audit
from broker.store import Db

ADMIN = "admin"
"""The principal whom the starter policy lets do everything."""
LINK_LIFETIME_MS = 15 * 60_000


def sign_in_link(db: Db, url: str, principal: str, by: str) -> str:
    """It works once. Whoever can write to the store can make a key too, so this gives them nothing more."""
    audit.record_admin(db, by, "sign_ins.link", principal, {})
    return f"{url}/sign-in/link?code={sign_ins.create(db, Caller(principal), LINK_LIFETIME_MS, is_link=True)}"


def is_awaited(db: Db) -> bool:
    return not any(key["status"] == "active" for key in keys.listing(db, ADMIN))
