"""Webhook secrets, and messages that have not arrived."""

from broker.identity import Caller
from broker.journal import outbox
from broker.ledger import audit
from broker.schemas import Page, PageQuery, page_of
from broker.schemas.operations import UndeliveredView, WebhookSecret
from broker.services.authority import Authority
from broker.store import Db, Row, Store, Where
from broker.util import clock


class Notifications:
    """A caller's webhook secret, and the messages that were not delivered."""

    def __init__(self, store: Store, authority: Authority) -> None:
        self._store, self._authority = store, authority

    async def secret(self, caller: Caller, *, renew: bool = False) -> WebhookSecret:
        return WebhookSecret(secret=await self._store.write(_secret, caller.principal, renew))

    async def undelivered(self, caller: Caller, query: PageQuery) -> Page[UndeliveredView]:
        """The caller's own webhooks or, with `admin tasks`, everything."""
        where = Where().add("id > ?", query.cursor)
        if not self._authority.decide(caller, "admin", "tasks").allowed:
            where.add("target = ?", outbox.TASK_TARGET + caller.principal)
        sql = f"SELECT * FROM outbox WHERE {where} ORDER BY id LIMIT ?"
        rows = await self._store.report(lambda db: db.all(sql, *where.params, query.limit + 1))
        return page_of(rows, query.limit, _view, lambda message: message.id)


def _secret(db: Db, principal: str, renew: bool) -> str:
    if renew:
        audit.record_admin(db, principal, "webhook_secret.rotate", principal, {})
    return outbox.secret_of(db, principal, renew=renew)


def _view(row: Row) -> UndeliveredView:
    return UndeliveredView(
        **{name: row[name] for name in ("id", "target", "topic", "attempts", "last_error")},
        created_at=clock.to_iso(row["created_ms"]),
        next_attempt_at=row["due_ms"] and clock.to_iso(row["due_ms"]),
    )
