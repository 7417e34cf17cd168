"""Signing a browser in and out. A sign-in lives in the database, and ends with the key that opened it."""

import hmac
from typing import TYPE_CHECKING

from broker.errors import BrokerError
from broker.identity import Caller, keys, rates, sign_ins, state_of
from broker.identity.encryption import Cipher
from broker.ledger import audit
from broker.runtime import RuntimeRef
from broker.services.authority import Authority
from broker.store import Db, Store
from broker.util import clock

if TYPE_CHECKING:
    from broker.identity.oidc_sign_in import SignInAttempt

REFRESHES_PER_MINUTE = 1200


class SignIns:
    """Each way in returns the browser's cookie."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def holder(self, cookie: str) -> Caller | None:
        return await self._store.read(sign_ins.holder, cookie, "cookie", self._runtime_ref.current.config.oidc)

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
        oidc = self._runtime_ref.current.config.oidc

        def use_link(db: Db) -> str | None:
            if (caller := sign_ins.holder(db, code, "link", oidc)) is None:
                return None
            sign_ins.end(db, caller.sign_in_id)
            return _open(db, caller, "link")

        # The read is so that a stranger's made-up code costs no write.
        if await self._store.read(sign_ins.owner_of, code) and (cookie := await self._store.write(use_link)):
            return cookie
        raise BrokerError(401, "unauthenticated", "That link has been used, or has expired. Sign in with a key.")

    async def provider_address(self, secret: str, redirect_uri: str, *, for_device: bool) -> str:
        return await self._attempt(secret, redirect_uri).address(renewable=for_device)

    async def open_with_provider(
        self, secret: str, redirect_uri: str, state: str, code: str, *, cookie: str, for_device: bool
    ) -> str:
        """A browser that is signed in as the same person keeps its `cookie`, so that its other tabs' forms work."""
        provider, config = self._authority.single_sign_on, self._runtime_ref.current.config
        if not (secret and hmac.compare_digest(state.encode(), state_of(secret).encode())):
            detail = "That sign-in was not started in this browser, or took too long. Try again."
            raise BrokerError(401, "unauthenticated", detail)
        claims, refresh_token = await self._attempt(secret, redirect_uri).confirm(code)
        await self._authority.note_sign_in(caller := provider.caller(claims), claims)
        encrypted = Cipher(config).encrypt(refresh_token, caller.principal) if for_device and refresh_token else ""

        def enter(db: Db) -> str:
            present = sign_ins.holder(db, cookie, "cookie", config.oidc)
            expires_ms = clock.now_ms() + provider.config.session_s * 1000
            if present and present.principal == caller.principal:
                sign_in_id, kept = present.sign_in_id, cookie
                sign_ins.renew(db, sign_in_id, caller)
                sign_ins.extend(db, sign_in_id, expires_ms)
            else:
                sign_in_id, kept = sign_ins.start(db, caller, "console", expires_ms), None
            if for_device:
                sign_ins.keep_provider_token(db, sign_in_id, encrypted)
            _record(db, caller, "oidc")
            return sign_ins.issue(db, sign_in_id, "cookie", expires_ms, kept)

        return await self._store.write(enter)

    async def close(self, caller: Caller) -> None:
        await self._store.write(sign_ins.end, caller.sign_in_id)

    def _attempt(self, secret: str, redirect_uri: str) -> "SignInAttempt":
        from broker.identity.oidc_sign_in import SignInAttempt  # Slow to import.

        return SignInAttempt(self._authority.single_sign_on, secret, redirect_uri)


def _open(db: Db, caller: Caller, way: str) -> str:
    _record(db, caller, way)
    return sign_ins.create(db, caller)


def _record(db: Db, caller: Caller, way: str) -> None:
    audit.record_admin(db, caller.principal, "sessions.open", caller.key_id or caller.principal, {"with": way})
