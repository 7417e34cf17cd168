"""An OpenID Connect provider: its discovery document, its keys, and the tokens that it signs."""

import asyncio
import logging
import re
from typing import Any

import jwt

from broker.config.oidc import OidcConfig, is_secure
from broker.errors import BrokerError, SetupError
from broker.executor import Json
from broker.identity import Caller, oauth_client
from broker.identity.people import PREFIX
from broker.util import clock

log = logging.getLogger(__name__)

ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
MAX_TOKEN_CHARS = 32_768
CLOCK_SKEW_S = 30
FRESH_MS = 300_000
# Keys outlast an outage at the provider by this long.
STALE_MS = 3_600_000
# A token that names an unknown key makes the broker look again, but no more often than this.
RETRY_MS = 10_000
FETCH_FAULTS = (*oauth_client.CALL_FAULTS, jwt.PyJWTError)


class OidcProvider:
    """The company's identity provider: its published keys, and the check of its tokens."""

    def __init__(self, config: OidcConfig) -> None:
        self.config = config
        self._document: Json = {}
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_ms = self._tried_ms = 0
        self._fetching = asyncio.Lock()

    async def discovery(self) -> Json:
        """Raises `BrokerError` 503 if the provider has not answered for too long."""
        if clock.now_ms() - self._fetched_ms > FRESH_MS:
            await self._refresh()
        if clock.now_ms() - self._fetched_ms > STALE_MS:
            detail = "The identity provider does not answer. Try again; the broker's log has the cause."
            raise BrokerError(503, "identity_provider_unavailable", detail, retry_after_s=RETRY_MS // 1000)
        return self._document

    async def verify(self, token: str, audience: str | None = None) -> Json:
        """Returns the claims. A browser's ID token has the client's id as its `audience`."""
        try:
            if len(token) > MAX_TOKEN_CHARS:
                raise jwt.InvalidTokenError("it is too long")
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in ALGORITHMS:
                raise jwt.InvalidTokenError("it is not signed with a public key")
            await self.discovery()
            if header.get("kid") not in self._keys:
                await self._refresh()
            if not (key := self._keys.get(header.get("kid"))):
                raise jwt.InvalidTokenError("the provider does not list its key")
            claims = jwt.decode(
                token,
                key.key,
                ALGORITHMS,
                issuer=self.config.issuer,
                leeway=CLOCK_SKEW_S,
                options={"require": ["exp", "iss"], "verify_aud": False},
            )
            wanted = [audience] if audience else self.config.audience
            if not any(named in wanted for named in _audiences(claims, is_id_token=bool(audience))):
                raise jwt.InvalidTokenError("its audience is not this broker")
            return claims
        except (jwt.PyJWTError, TypeError, ValueError) as error:
            raise _refusal(str(error)[:200]) from None

    def caller(self, claims: Json) -> Caller:
        """The prefix keeps a subject that is spelt like a role, or like a key's holder, from being one."""
        config = self.config
        subject = claims.get(config.subject_claim)
        if not isinstance(subject, str) or not subject.isprintable() or not re.fullmatch(r"\S{1,250}", subject):
            raise _refusal(f"it has no usable {config.subject_claim!r} claim")
        if config.subject_claim == "email":
            if not _has_verified_email(claims):
                raise _refusal("its email address is not marked as verified, by `email_verified` or `xms_edov`")
            subject = subject.lower()
        left_out = [*claims.get("_claim_names", ()), *(["groups"] if claims.get("hasgroups") else [])]
        if config.groups and config.groups_claim in left_out:
            # Going on without them would shed the groups' denials.
            raise _refusal("it leaves out the groups, since there are too many. Have the provider filter them")
        groups = _claim(claims, config.groups_claim)
        names = tuple(name for name in (groups if isinstance(groups, list) else [groups]) if isinstance(name, str))
        expires_ms = (int(claims["exp"]) + CLOCK_SKEW_S) * 1000
        return Caller(PREFIX + subject, config.roles_for(names), expires_ms=expires_ms, provider_groups=names)

    async def count_keys(self) -> int:
        """Raises `SetupError`, with the cause."""
        try:
            return len({key.key_id for key in (await self._fetch())[1].values()})
        except FETCH_FAULTS as error:
            raise SetupError(f"{self.config.issuer} cannot be used: {str(error) or 'it does not answer'}") from None

    async def _refresh(self) -> None:
        async with self._fetching:
            if clock.now_ms() - self._tried_ms < RETRY_MS:
                return
            try:
                self._document, self._keys = await self._fetch()
                self._fetched_ms = clock.now_ms()
            except FETCH_FAULTS as error:
                log.error("the identity provider failed", extra={"issuer": self.config.issuer, "error": repr(error)})
            self._tried_ms = clock.now_ms()

    async def _fetch(self) -> tuple[Json, dict[str | None, jwt.PyJWK]]:
        issuer = self.config.issuer
        document = await _get(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
        if document.get("issuer") != issuer:
            raise ValueError(f"it calls itself {document.get('issuer')!r}. Set oidc.issuer to exactly that.")
        if not is_secure(str(document.get("jwks_uri"))):
            raise ValueError("its jwks_uri is not an https:// address")
        listed = jwt.PyJWKSet.from_dict(await _get(document["jwks_uri"])).keys
        signing = [key for key in listed if key.public_key_use in (None, "sig") and key.key_type != "oct"]
        keys = {key.key_id: key for key in signing}
        return document, keys | {None: signing[0]} if len(signing) == 1 else keys


async def _get(url: str) -> Json:
    found = (await oauth_client.call("GET", url)).raise_for_status().json()
    if not isinstance(found, dict):
        raise ValueError(f"{url} did not give a JSON object")
    return found


def _audiences(claims: Json, *, is_id_token: bool) -> list[Any]:
    # Cognito's access tokens name only the client that they were issued to.
    if "aud" not in claims and claims.get("token_use") == "access" and not is_id_token:
        return [claims.get("client_id")]
    named = claims.get("aud")
    return named if isinstance(named, list) else [named]


def _has_verified_email(claims: Json) -> bool:
    if "email_verified" in claims:
        return claims["email_verified"] in (True, "true")
    # Entra has only this, which says that the owner of the address's domain vouches for it.
    return claims.get("xms_edov") in (True, "true", "1")


def _claim(claims: Json, name: str) -> Any:
    found: Any = claims
    for part in [name] if name in claims else name.split("."):
        found = found.get(part) if isinstance(found, dict) else None
    return found


def _refusal(reason: str) -> BrokerError:
    return BrokerError(401, "unauthenticated", f"The token was refused: {reason}. Get a new one from your provider.")
