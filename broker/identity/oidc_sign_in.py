"""A person's sign-in at an OpenID provider: the authorization code flow with PKCE, and its renewal."""

import logging
from typing import NamedTuple

from yarl import URL

from broker.config.oidc import is_secure
from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import digest, state_of
from broker.identity.oauth_client import OAuthClient, TokenError, challenge
from broker.identity.oidc import OidcProvider

log = logging.getLogger(__name__)


class Confirmation(NamedTuple):
    """What the provider says of a person."""

    claims: Json
    refresh_token: str | None


class SignInAttempt:
    """One attempt. The browser keeps its random secret, from which the state, the nonce and the verifier all come."""

    def __init__(self, provider: OidcProvider, secret: str, redirect_uri: str) -> None:
        self._provider, self._config, self._redirect_uri = provider, provider.config, redirect_uri
        self._state, self._nonce, self._verifier = state_of(secret), digest(f"nonce:{secret}"), digest(f"pkce:{secret}")

    async def address(self, *, renewable: bool = False) -> str:
        asked = {"client_id": str(self._config.client_id), "redirect_uri": self._redirect_uri, "response_type": "code"}
        asked |= {"scope": " ".join(self._config.scopes), "state": self._state, "nonce": self._nonce}
        asked |= challenge(self._verifier) | (await self._offline_access() if renewable else {})
        return str(URL(await _endpoint(self._provider, "authorization_endpoint")).update_query(asked))

    async def _offline_access(self) -> dict[str, str]:
        """Google and Cognito refuse the standard's scope. Google takes `access_type`, which others ignore."""
        asked = {"access_type": "offline"}
        if "offline_access" in (await self._provider.discovery()).get("scopes_supported", ["offline_access"]):
            asked["scope"] = " ".join(dict.fromkeys([*self._config.scopes, "offline_access"]))
        # Entra would refuse everyone who may not consent to apps, although an admin has consented for them.
        return asked if "//login.microsoftonline." in self._config.issuer else asked | {"prompt": "consent"}

    async def confirm(self, code: str) -> Confirmation:
        grant = {"grant_type": "authorization_code", "code": code, "code_verifier": self._verifier}
        try:
            confirmed = await _ask(self._provider, grant | {"redirect_uri": self._redirect_uri})
        except TokenError:
            detail = "The identity provider did not confirm the sign-in. Try again; the broker's log has the cause."
            raise BrokerError(401, "unauthenticated", detail) from None
        if confirmed.claims.get("nonce") != self._nonce:
            raise BrokerError(401, "unauthenticated", "The provider's answer is for another sign-in. Try again.")
        return confirmed


async def ask_again(provider: OidcProvider, refresh_token: str) -> Confirmation | None:
    """None if the provider no longer vouches for the person."""
    try:
        return await _ask(provider, {"grant_type": "refresh_token", "refresh_token": refresh_token})
    except TokenError as error:
        if error.grant_has_ended:
            return None
        detail = "The identity provider did not renew the sign-in. Try again; the broker's log has the cause."
        raise BrokerError(503, "identity_provider_unavailable", detail, retry_after_s=10) from None


async def _ask(provider: OidcProvider, grant: dict[str, str]) -> Confirmation:
    config = provider.config
    methods = (await provider.discovery()).get("token_endpoint_auth_methods_supported") or ()
    secret = config.client_secret.get_secret_value() if config.client_secret else None
    client = OAuthClient(await _endpoint(provider, "token_endpoint"), str(config.client_id), secret, methods)
    try:
        answer = await client.tokens(grant)
        if "id_token" not in answer:
            raise TokenError("it gave no ID token, so the person's groups are not known", "invalid_grant")
    except TokenError as error:
        log.error("a sign-in failed at the identity provider", extra={"issuer": config.issuer, "error": str(error)})
        raise
    return Confirmation(await provider.verify(str(answer["id_token"]), config.client_id), answer.get("refresh_token"))


async def _endpoint(provider: OidcProvider, name: str) -> str:
    address = str((await provider.discovery()).get(name))
    if not is_secure(address):
        raise BrokerError(503, "identity_provider_unavailable", f"The provider lists no https:// {name}.")
    return address
