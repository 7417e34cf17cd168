"""A browser's sign-in at an OpenID provider: the authorization code flow, with PKCE."""

import base64
import hashlib
import logging
from urllib.parse import quote

from yarl import URL

from broker.config.oidc import is_secure
from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import digest
from broker.identity.oidc import FETCH_FAULTS, OidcProvider, call_provider

log = logging.getLogger(__name__)


class SignInAttempt:
    """One attempt. The browser keeps its random secret, from which the state, the nonce and the verifier all come."""

    def __init__(self, provider: OidcProvider, secret: str, redirect_uri: str) -> None:
        self._provider, self._config = provider, provider.config
        self._client = {"client_id": str(self._config.client_id), "redirect_uri": redirect_uri}
        self.state, self._nonce, self._verifier = (digest(f"{use}:{secret}") for use in ("state", "nonce", "verifier"))

    async def address(self) -> str:
        challenge = base64.urlsafe_b64encode(hashlib.sha256(self._verifier.encode()).digest()).rstrip(b"=").decode()
        asked = {"response_type": "code", "scope": " ".join(self._config.scopes), "state": self.state}
        proof = {"nonce": self._nonce, "code_challenge": challenge, "code_challenge_method": "S256"}
        return str(URL(await self._endpoint("authorization_endpoint")).update_query(self._client | asked | proof))

    async def claims(self, code: str) -> Json:
        claims = await self._provider.verify(await self._id_token(code), self._config.client_id)
        if claims.get("nonce") != self._nonce:
            raise BrokerError(401, "unauthenticated", "The provider's answer is for another sign-in. Try again.")
        return claims

    async def _id_token(self, code: str) -> str:
        form = self._client | {"grant_type": "authorization_code", "code": code, "code_verifier": self._verifier}
        headers = {}
        methods = (await self._provider.discovery()).get("token_endpoint_auth_methods_supported") or ()
        secret = self._config.client_secret
        if secret and "client_secret_post" in methods and "client_secret_basic" not in methods:
            form["client_secret"] = secret.get_secret_value()
        elif secret:
            # Okta refuses a request that names the client in the form as well.
            pair = ":".join(quote(part, safe="") for part in (form.pop("client_id"), secret.get_secret_value()))
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        address = await self._endpoint("token_endpoint")
        try:
            answer = (await call_provider("POST", address, data=form, headers=headers)).json()
            if "id_token" in answer:
                return str(answer["id_token"])
            cause = ": ".join(str(answer[part])[:300] for part in ("error", "error_description") if part in answer)
        except (*FETCH_FAULTS, TypeError, AttributeError) as error:
            cause = repr(error)
        log.error("a sign-in failed at the identity provider", extra={"issuer": self._config.issuer, "error": cause})
        detail = "The identity provider did not confirm the sign-in. Try again; the broker's log has the cause."
        raise BrokerError(401, "unauthenticated", detail)

    async def _endpoint(self, name: str) -> str:
        address = str((await self._provider.discovery()).get(name))
        if not is_secure(address):
            raise BrokerError(503, "identity_provider_unavailable", f"The provider lists no https:// {name}.")
        return address
