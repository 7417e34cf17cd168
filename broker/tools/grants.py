"""Each person's tokens at a connector, stored encrypted and renewed when they are due."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from broker.config import Config
from broker.executor import Json
from broker.identity import keys, leases, people
from broker.identity.encryption import Cipher
from broker.identity.oauth_client import CALL_FAULTS, OAuthClient, TokenError
from broker.ledger import audit
from broker.store import Db, Row, Store
from broker.util import clock
from broker.util.jsontext import dumps, loads

log = logging.getLogger(__name__)

RENEW_EARLY_MS = 30_000


@dataclass(frozen=True)
class Tokens:
    """A grant's tokens, with all that it takes to renew and revoke them."""

    client: OAuthClient
    resource: str
    revocation_endpoint: str | None
    access: str = field(default="", repr=False)
    refresh: str | None = field(default=None, repr=False)
    due_ms: int | None = None

    def updated(self, answer: Json) -> Self:
        lifetime_s = str(answer.get("expires_in"))
        due_ms = clock.now_ms() + int(lifetime_s) * 1000 - RENEW_EARLY_MS if lifetime_s.isdecimal() else None
        refresh = answer.get("refresh_token") or self.refresh
        return replace(self, access=answer["access_token"], refresh=refresh, due_ms=due_ms)

    @property
    def is_due(self) -> bool:
        return self.due_ms is not None and self.due_ms <= clock.now_ms()


class Grant:
    """One person's grant at one connector, which they may not have given yet."""

    def __init__(self, store: Store, config: Config, person: str, connector: str) -> None:
        self._store, self._config, self.person, self.connector = store, config, person, connector
        self._url = str(config.connectors[connector].url)
        self._place = dumps([person, connector, self._url])

    async def stored(self) -> Tokens | None:
        """Nobody can use the grant of someone who has lost their way in to the broker."""

        def find(db: Db) -> Row | None:
            sql = "SELECT tokens, created_ms FROM connector_grants WHERE principal = ? AND connector = ? AND url = ?"
            row = db.one(sql, self.person, self.connector, self._url)
            return None if row and _has_left(db, self.person, row["created_ms"]) else row

        row = await self._store.read(find)
        if not (row and (text := Cipher(self._config).decrypt(row["tokens"], self._place))):
            return None
        fields = loads(text)
        return Tokens(**fields | {"client": OAuthClient(**fields["client"])})

    async def current(self, refused: str | None = None) -> Tokens | None:
        """None if the person has to connect. `refused` is an access token that the connector no longer takes."""
        tokens = await self.stored()
        if tokens and (tokens.is_due or tokens.access == refused):
            # A new refresh token must be stored even if the caller is cancelled, since the old one is spent.
            return await asyncio.shield(self._renew(tokens))
        return tokens

    def save(self, db: Db, tokens: Tokens) -> None:
        db.run(
            "INSERT INTO connector_grants (principal, connector, url, tokens, created_ms) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (principal, connector) DO UPDATE SET url = excluded.url, tokens = excluded.tokens, "
            "created_ms = excluded.created_ms",
            *(self.person, self.connector, self._url, self._encrypted(tokens), clock.now_ms()),
        )
        audit.record_admin(db, self.person, "connections.open", self.connector, {})

    async def end(self, *, by: str) -> None:
        """The connector is told too, if it has a way."""
        async with leases.held(self._store, self._place):
            tokens = await self.stored()
            await self._store.write(self._delete, by, "ended by hand")
        if tokens and tokens.revocation_endpoint:
            with suppress(*CALL_FAULTS):
                await tokens.client.post(tokens.revocation_endpoint, {"token": tokens.refresh or tokens.access})

    async def _renew(self, old: Tokens) -> Tokens | None:
        async with leases.held(self._store, self._place):
            if (tokens := await self.stored()) != old:
                return tokens
            try:
                if not old.refresh:
                    raise TokenError("there is no refresh token", "invalid_grant")
                grant = {"grant_type": "refresh_token", "refresh_token": old.refresh, "resource": old.resource}
                tokens = old.updated(await old.client.tokens(grant))
            except TokenError as error:
                log.warning("a grant was not renewed", extra={"connector": self.connector, "error": str(error)})
                if not error.grant_has_ended:
                    return old
                await self._store.write(self._delete, self.person, "the connector did not renew it")
                return None
            sql = "UPDATE connector_grants SET tokens = ? WHERE principal = ? AND connector = ?"
            await self._store.write(lambda db: db.run(sql, self._encrypted(tokens), self.person, self.connector))
            return tokens

    def _encrypted(self, tokens: Tokens) -> str:
        return Cipher(self._config).encrypt(dumps(asdict(tokens)), self._place)

    def _delete(self, db: Db, by: str, reason: str) -> None:
        _delete(db, self.person, self.connector, by, reason)


def end_all(db: Db, person: str, *, by: str, reason: str) -> None:
    for connector in connected_since(db, person):
        _delete(db, person, connector, by, reason)


def _delete(db: Db, person: str, connector: str, by: str, reason: str) -> None:
    if db.run("DELETE FROM connector_grants WHERE principal = ? AND connector = ?", person, connector):
        audit.record_admin(db, by, "connections.end", connector, {"principal": person, "reason": reason})


def _has_left(db: Db, person: str, connected_ms: int) -> bool:
    return people.is_stale(row) if (row := people.find(db, person)) else keys.has_lapsed(db, person, connected_ms)


def connected_since(db: Db, person: str) -> Mapping[str, int]:
    rows = db.all("SELECT connector, created_ms FROM connector_grants WHERE principal = ?", person)
    return {row["connector"]: row["created_ms"] for row in rows}
