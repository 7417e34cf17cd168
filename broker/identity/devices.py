"""The codes of device sign-in (RFC 8628): one that the device keeps, and a short one that a person confirms."""

import re
import secrets

from broker.errors import BrokerError
from broker.identity import digest
from broker.store import Db, Row
from broker.util import clock

CODE_LIFETIME_S = 600
# With no vowels, a code spells no word.
LETTERS = "BCDFGHJKLMNPQRSTVWXZ"


def create(db: Db, client: str) -> tuple[str, str]:
    """Returns the device's code and the person's."""
    device_code, now = secrets.token_urlsafe(32), clock.now_ms()
    user_code = _as_shown("".join(secrets.choice(LETTERS) for _ in range(8)))
    db.run("DELETE FROM device_codes WHERE expires_ms <= ?", now)
    db.run("DELETE FROM rates WHERE account LIKE ? AND whole_us <= ?", "devices/%", now * 1000)
    db.run(
        "INSERT INTO device_codes (hash, user_code, client, status, expires_ms) VALUES (?, ?, ?, 'pending', ?)",
        *(digest(device_code), user_code, client, now + CODE_LIFETIME_S * 1000),
    )
    return device_code, user_code


def pending(db: Db, typed: str) -> Row:
    sql = "SELECT * FROM device_codes WHERE user_code = ? AND status = 'pending' AND expires_ms > ?"
    if row := db.one(sql, _as_shown(typed), clock.now_ms()):
        return row
    detail = "That code is wrong, used or expired. Check it, or start again in your terminal."
    raise BrokerError(404, "code_not_found", detail)


def decide(db: Db, user_code: str, sign_in_id: str | None) -> None:
    status = "approved" if sign_in_id else "denied"
    db.run("UPDATE device_codes SET status = ?, sign_in_id = ? WHERE user_code = ?", status, sign_in_id, user_code)


def find(db: Db, device_code: str) -> Row | None:
    return db.one("SELECT * FROM device_codes WHERE hash = ? AND expires_ms > ?", digest(device_code), clock.now_ms())


def use_up(db: Db, device_code: str) -> bool:
    return bool(db.run("DELETE FROM device_codes WHERE hash = ?", digest(device_code)))


def _as_shown(typed: str) -> str:
    letters = re.sub(r"[^A-Z]", "", typed[:100].upper())
    return f"{letters[:4]}-{letters[4:]}"
