"""Signing a device in through the console, and renewing its short-lived tokens."""

import asyncio
import re
from dataclasses import replace
from typing import NamedTuple

from broker.errors import BrokerError
from broker.identity import Caller, devices, leases, people, rates, sign_ins
from broker.identity.encryption import Cipher
from broker.ledger import audit
from broker.runtime import RuntimeRef
from broker.services.authority import Authority
from broker.store import Db, Row, Store
from broker.tools import grants
from broker.util import clock

STARTS_PER_MINUTE = 600
GUESSES_PER_MINUTE = 30
# Several programs on one device may renew at the same moment, each with the same refresh token.
REUSE_MS = 60_000
# The hook is asked after a model call, which may have been the last use of an access token.
HOOK_OUTLASTS_MS = 3_600_000
_CLIENT = re.compile(r"(?!console$|link$)[\w.-]{1,40}", re.ASCII)


class Tokens(NamedTuple):
    """What a device is given at sign-in, and at each renewal."""

    principal: str
    access_token: str
    refresh_token: str
    expires_in_s: int


class Devices:
    """The codes of its refusals are OAuth's."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def start(self, client: str, address: str) -> tuple[str, str]:
        """Returns the device's code and the person's. Anyone may ask, so each `address` has a limit."""
        # A missing key is better reported before a person has been sent to the browser.
        self._cipher()
        await self._store.write(
            rates.take, [rates.Allowance("devices", "starts_per_minute", address, STARTS_PER_MINUTE)]
        )
        return await self._store.write(devices.create, client if _CLIENT.fullmatch(client) else "device")

    async def needs_provider(self, caller: Caller) -> bool:
        """Whether the browser must first fetch a refresh token for the device from the identity provider."""
        row = await self._store.read(sign_ins.find, caller.sign_in_id)
        return row is not None and caller.principal.startswith(people.PREFIX) and row["provider_token"] is None

    async def pending(self, caller: Caller, user_code: str) -> Row:
        allowance = rates.Allowance("devices", "codes_per_minute", caller.principal, GUESSES_PER_MINUTE)
        await self._store.write(rates.take, [allowance])
        return await self._store.read(devices.pending, user_code)

    async def decide(self, caller: Caller, user_code: str, *, approve: bool, team: str | None) -> None:
        await self.pending(caller, user_code)
        team = team if team in self._authority.describe(caller).teams else None
        longest_ms = self._runtime_ref.current.config.devices.sign_in_days * 86_400_000

        def decide(db: Db) -> None:
            asked, browser = devices.pending(db, user_code), sign_ins.find(db, caller.sign_in_id)
            if not (approve and browser):
                devices.decide(db, asked["user_code"], None)
                return
            # With nobody to ask whether the person is still here, the device gets no longer than the browser has.
            can_check = caller.key_id or browser["provider_token"]
            expires_ms = clock.now_ms() + longest_ms if can_check else browser["expires_ms"]
            sign_in_id = sign_ins.start(db, replace(caller, team=team), asked["client"], expires_ms)
            sign_ins.keep_provider_token(db, sign_in_id, browser["provider_token"])
            sign_ins.keep_provider_token(db, caller.sign_in_id, None)
            devices.decide(db, asked["user_code"], sign_in_id)
            audit.record_admin(db, caller.principal, "sign_ins.approve", sign_in_id, {"client": asked["client"]})

        await self._store.write(decide)

    async def collect(self, device_code: str) -> Tokens:
        if (asked := await self._store.read(devices.find, device_code)) is None:
            raise BrokerError(400, "expired_token", "The code has expired. Sign in again.")
        if asked["status"] == "pending":
            raise BrokerError(400, "authorization_pending", "The code has not been confirmed yet.")
        if asked["status"] == "denied" or not await self._store.write(devices.use_up, device_code):
            raise BrokerError(400, "access_denied", "The sign-in was refused in the browser.")
        return await self._store.write(self._issue, asked["sign_in_id"])

    async def renew(self, refresh_token: str) -> Tokens:
        oidc = self._runtime_ref.current.config.oidc
        if (caller := await self._store.read(sign_ins.holder, refresh_token, "refresh", oidc)) is None:
            raise _signed_out()
        if caller.principal.startswith(people.PREFIX):
            # The provider's new token must be stored even if the device hangs up, since the old one is spent.
            await asyncio.shield(self._ask_provider(caller.sign_in_id))

        def renew(db: Db) -> Tokens:
            sign_ins.shorten(db, refresh_token, clock.now_ms() + REUSE_MS)
            if not caller.principal.startswith(people.PREFIX):
                sign_ins.renew(db, caller.sign_in_id, caller)
            return self._issue(db, caller.sign_in_id)

        return await self._store.write(renew)

    async def revoke(self, token: str) -> None:
        """Any of a sign-in's tokens ends all of it."""
        if row := await self._store.read(sign_ins.owner_of, token):
            await self._store.write(end, row, by=row["principal"], reason="signed out")

    def hook_token(self, sign_in_id: str) -> str:
        """Opens only the hook. It stays the same, since Claude Code asks its user about each change to a hook."""
        return f"{sign_ins.TOKEN_PREFIX}_{self._cipher().derive(f'hook:{sign_in_id}').hex()[:48]}"

    async def _ask_provider(self, sign_in_id: str) -> None:
        from broker.identity.oidc_sign_in import ask_again  # Slow to import.

        async with leases.held(self._store, sign_in_id):
            row = await self._store.read(sign_ins.find, sign_in_id)
            if not (row and row["provider_token"]):
                return
            provider, cipher, principal = self._authority.single_sign_on, self._cipher(), row["principal"]
            token, confirmed, caller = cipher.decrypt(row["provider_token"], principal), None, None
            try:
                if token and (confirmed := await ask_again(provider, token)):
                    caller = provider.caller(confirmed.claims)
            except BrokerError as error:
                if error.status != 401:
                    raise
            if not (confirmed and caller and caller.principal == principal):
                await self._store.write(take_away, row, by=principal, reason="the identity provider did not renew it")
                return
            if confirmed.refresh_token:
                encrypted = cipher.encrypt(confirmed.refresh_token, principal)
                await self._store.write(sign_ins.keep_provider_token, sign_in_id, encrypted)
            await self._store.write(sign_ins.renew, sign_in_id, caller)
            await self._authority.note_sign_in(caller, confirmed.claims)

    def _issue(self, db: Db, sign_in_id: str) -> Tokens:
        if (row := sign_ins.find(db, sign_in_id)) is None:
            raise _signed_out()
        now = clock.now_ms()
        expires_ms = min(now + self._runtime_ref.current.config.devices.token_s * 1000, row["expires_ms"])
        sign_ins.issue(db, sign_in_id, "hook", expires_ms + HOOK_OUTLASTS_MS, self.hook_token(sign_in_id))
        access_token = sign_ins.issue(db, sign_in_id, "access", expires_ms)
        refresh_token = sign_ins.issue(db, sign_in_id, "refresh", row["expires_ms"])
        return Tokens(row["principal"], access_token, refresh_token, (expires_ms - now) // 1000)

    def _cipher(self) -> Cipher:
        return Cipher(self._runtime_ref.current.config)


def end(db: Db, sign_in: Row, *, by: str, reason: str) -> None:
    sign_ins.end(db, sign_in["id"])
    detail = {"principal": sign_in["principal"], "client": sign_in["client"], "reason": reason}
    audit.record_admin(db, by, "sign_ins.end", sign_in["id"], detail)


def take_away(db: Db, sign_in: Row, *, by: str, reason: str) -> None:
    """For a sign-in that its holder did not give up. Nobody can go on using their accounts at connectors either."""
    end(db, sign_in, by=by, reason=reason)
    grants.end_all(db, sign_in["principal"], by=by, reason="their sign-in was ended")


def _signed_out() -> BrokerError:
    return BrokerError(401, "invalid_grant", "This sign-in has ended. Sign in again.")
