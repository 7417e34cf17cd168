"""The broker as an OAuth client, of the identity provider and of connectors."""

import asyncio
import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import httpx2

from broker.config.proxies import proxy_for
from broker.executor import Json

TIMEOUT_S = 5
CALL_FAULTS = (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ValueError)
# GitHub has a name of its own for it.
ENDED_GRANT_ERRORS = ("invalid_grant", "bad_refresh_token")


class TokenError(Exception):
    """A token request that failed. Its text is for the log."""

    def __init__(self, cause: str, code: str = "") -> None:
        super().__init__(cause)
        self.code = code

    @property
    def grant_has_ended(self) -> bool:
        """Any other failure may pass, and is no reason to sign someone out."""
        return self.code in ENDED_GRANT_ERRORS


@dataclass(frozen=True)
class OAuthClient:
    """A client's credentials at one token endpoint."""

    token_endpoint: str
    client_id: str
    client_secret: str | None = field(repr=False)
    auth_methods: Sequence[str]

    async def tokens(self, grant: Mapping[str, str]) -> Json:
        """Raises `TokenError`."""
        try:
            answer = (await self.post(self.token_endpoint, grant)).json()
        except CALL_FAULTS as error:
            raise TokenError(repr(error)) from None
        if not isinstance(answer, dict):
            raise TokenError("the answer is not a JSON object")
        if not isinstance(answer.get("access_token"), str):
            cause = ": ".join(str(answer[part])[:300] for part in ("error", "error_description") if part in answer)
            raise TokenError(cause, str(answer.get("error")))
        return answer

    async def post(self, address: str, fields: Mapping[str, str]) -> httpx2.Response:
        form, headers = {"client_id": self.client_id, **fields}, {"Accept": "application/json"}
        secret, methods = self.client_secret, self.auth_methods
        if secret and "client_secret_post" in methods and "client_secret_basic" not in methods:
            form["client_secret"] = secret
        elif secret:
            # Okta refuses a request that names the client in the form as well.
            pair = ":".join(quote(part, safe="") for part in (form.pop("client_id"), secret))
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        return await call("POST", address, data=form, headers=headers)


def challenge(verifier: str) -> dict[str, str]:
    """PKCE's parameters."""
    hashed = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=").decode()
    return {"code_challenge": hashed, "code_challenge_method": "S256"}


async def call(method: str, url: str, **options: Any) -> httpx2.Response:
    """Follows no redirect. Raises one of `CALL_FAULTS`."""
    client = httpx2.AsyncClient(
        transport=httpx2.AsyncHTTPTransport(proxy=proxy_for(url)), timeout=None, trust_env=False
    )
    async with asyncio.timeout(TIMEOUT_S), client:
        return await client.request(method, url, **options)
