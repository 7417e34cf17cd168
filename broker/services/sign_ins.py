"""Signing a browser in and out. A sign-in lives in the database, and ends with the key that opened it."""

import hmac
from typing import TYPE_CHECKING

from broker.errors import BrokerError
from broker.identity import Caller, keys, rates, sign_ins
from broker.ledger import audit
from broker.services.authority import Authority
from broker.store import Db, Store

if TYPE_CHECKING:
    from broker.identity.oidc import OidcProvider
    from broker.identity.oidc_sign_in import SignInAttempt

REFRESHES_PER_MINUTE = 1200


class SignIns:
    """Each way in returns the new sign-in's token."""

    def __init__(self, store: Store, authority: Authority) -> None:
        self._store, self._authority = store, authority

    async def holder(self, token: str) -> Caller | None:
        caller = await self._store.read(sign_ins.holder, token)
        return caller if caller and await self._authority.is_current(caller) else None

    async def count_refresh(self, caller: Caller) -> None:
        """A page that is left open must not use up what the person and their apps may ask for."""
        allowance = rates.Allowance("console", "refreshes_per_minute", caller.principal, REFRESHES_PER_MINUTE)
        await self._store.write(rates.take, [allowance])

    async def open_with_key(self, key: str) -> str:
        if (row := await self._store.read(keys.holder, key.strip())) is None:
            detail = "That key is not valid. An admin makes one with `broker keys create`."
            raise BrokerError(401, "unauthenticated", detail)
        self._store.write_behind(keys.note_use, row["id"])
        return await self._store.write(_open, Caller(row["principal"], key_id=row["id"]), "key")

    async def open_with_link(self, code: str) -> str:
        if await self._store.read(sign_ins.has_link, code) and (
            caller := await self._store.write(sign_ins.use_link, code)
        ):
            return await self._store.write(_open, caller, "link")
        raise BrokerError(401, "unauthenticated", "That link has been used, or has expired. Sign in with a key.")

    async def provider_address(self, secret: str, redirect_uri: str) -> str:
        return await _sign_in(self._provider(), secret, redirect_uri).address()

    async def open_with_provider(self, secret: str, redirect_uri: str, state: str, code: str) -> str:
        provider = self._provider()
        attempt = _sign_in(provider, secret, redirect_uri)
        if not (secret and hmac.compare_digest(state.encode(), attempt.state.encode())):
            detail = "That sign-in was not started in this browser, or took too long. Try again."
            raise BrokerError(401, "unauthenticated", detail)
        claims = await attempt.claims(code)
        await self._authority.note_sign_in(caller := provider.caller(claims), claims)
        return await self._store.write(_open, caller, "oidc", provider.config.session_s * 1000)

    async def close(self, token: str) -> None:
        await self._store.write(sign_ins.end, token)

    def _provider(self) -> "OidcProvider":
        if (provider := self._authority.oidc) is None or not provider.config.client_id:
            raise BrokerError(404, "no_single_sign_on", "Single sign-on needs `oidc.client_id` in the config.")
        return provider


def _sign_in(provider: "OidcProvider", secret: str, redirect_uri: str) -> "SignInAttempt":
    from broker.identity.oidc_sign_in import SignInAttempt  # Slow to import.

    return SignInAttempt(provider, secret, redirect_uri)


def _open(db: Db, caller: Caller, way: str, lifetime_ms: int = sign_ins.LIFETIME_MS) -> str:
    audit.record_admin(db, caller.principal, "sessions.open", caller.key_id or caller.principal, {"with": way})
    return sign_ins.create(db, caller, lifetime_ms)
