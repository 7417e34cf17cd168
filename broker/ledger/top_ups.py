"""Top-ups, each of which can be taken back, and people's requests for one."""

from broker.errors import BrokerError
from broker.ledger import audit, holds
from broker.ledger.budgets import Account, Budgets
from broker.store import Db, Row
from broker.util import clock
from broker.util.ids import new_id
from broker.util.money import to_usd


def book(db: Db, account: Account, amount: int, by: str, reason: str, idempotency_key: str | None = None) -> None:
    """A repeat with the same key does nothing."""
    sql = "SELECT account, amount FROM top_ups WHERE principal = ? AND idempotency_key = ?"
    if idempotency_key and (earlier := db.one(sql, by, idempotency_key)):
        if (_owner(earlier["account"]), earlier["amount"]) != (_owner(account.key), amount):
            detail = "Another top-up has been made with this form or Idempotency-Key. Start a new one."
            raise BrokerError(422, "idempotency_key_reused", detail)
        return
    db.run(
        "INSERT INTO top_ups (id, account, amount, principal, reason, at_ms, idempotency_key) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        *(new_id("top"), account.key, amount, by, reason, clock.now_ms(), idempotency_key),
    )
    holds.add(db, [account], "topped_up", amount)
    _audit(db, by, "top_up", account, amount, reason=reason)
    db.announce(holds.FREED)


def undo(db: Db, budgets: Budgets, top_up_id: str, by: str) -> Account:
    """What has been spent of it stays spent, which can leave the budget over its limit."""
    row = db.one("SELECT * FROM top_ups WHERE id = ?", top_up_id) if top_up_id.isidentifier() else None
    if row is None:
        raise BrokerError(404, "top_up_not_found", f"There is no top-up {top_up_id[:100]!r}.")
    account = _current(budgets, row["account"])
    if not row["undone_by"]:
        db.run("UPDATE top_ups SET undone_by = ? WHERE id = ?", by, top_up_id)
        holds.add(db, [account], "topped_up", -row["amount"])
        _audit(db, by, "top_up.undo", account, row["amount"], top_up=top_up_id)
    return account


def of_budget(db: Db, name: str, window_ms: int) -> list[Row]:
    """Oldest first."""
    accounts = "SELECT account FROM balances WHERE budget = ? AND window_ms = ?"
    return db.all(f"SELECT * FROM top_ups WHERE account IN ({accounts}) ORDER BY at_ms, id", name, window_ms)


def ask(db: Db, account: Account, amount: int, by: str, reason: str) -> bool:
    """Replaces the principal's earlier request. Says whether this is news: none was open."""
    earlier = db.one("DELETE FROM budget_requests WHERE budget = ? AND principal = ? RETURNING *", account.budget, by)
    db.run(
        "INSERT INTO budget_requests (budget, principal, id, account, amount, reason, at_ms, status) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, 'open')",
        *(account.budget, by, new_id("req"), account.key, amount, reason, clock.now_ms()),
    )
    # So that a share from which nothing has been spent is listed.
    holds.add(db, [account], "spent", 0)
    _audit(db, by, "top_up.request", account, amount, reason=reason)
    return not (earlier and (earlier["status"], earlier["account"]) == ("open", account.key))


def requests(db: Db, name: str) -> list[Row]:
    return db.all("SELECT * FROM budget_requests WHERE budget = ? ORDER BY at_ms, id", name)


def open_request(db: Db, budgets: Budgets, request_id: str) -> tuple[Row, Account]:
    row = db.one("SELECT * FROM budget_requests WHERE id = ?", request_id) if request_id.isidentifier() else None
    if row is None:
        raise BrokerError(404, "request_not_found", "There is no such request. A newer one may have replaced it.")
    if row["status"] != "open":
        raise BrokerError(409, "already_decided", f"That request has been {row['status']} already.")
    return row, _current(budgets, row["account"])


def answer(db: Db, request: Row, account: Account, by: str, *, is_granted: bool) -> None:
    db.run("UPDATE budget_requests SET status = ? WHERE id = ?", "granted" if is_granted else "declined", request["id"])
    if is_granted:
        book(db, account, request["amount"], by, f"{request['principal']} asked: {request['reason']}".rstrip(": "))
    else:
        _audit(db, by, "top_up.decline", account, request["amount"], asked_by=request["principal"])


def _owner(account_key: str) -> tuple[str, str]:
    name, _, member = account_key.split("/", 2)
    return name, member


def _current(budgets: Budgets, account_key: str) -> Account:
    name, member = _owner(account_key)
    if name not in budgets.configs or (account := budgets.account(name, member, clock.now_ms())).key != account_key:
        raise BrokerError(409, "window_ended", f"That was for a window of the budget {name!r} that has ended.")
    return account


def _audit(db: Db, by: str, action: str, account: Account, amount: int, **more: str) -> None:
    detail = {"amount_usd": to_usd(amount), "window": clock.to_iso(account.window_ms), "principal": account.member}
    audit.record_admin(db, by, action, f"budget/{account.budget}", detail | more)
