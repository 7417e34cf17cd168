"""An endpoint gives a call its address and credentials, and splits a streamed reply into events.

A package offers a subclass as an entry point in the group `broker.providers`, and `cloud:` in the config names it.
"""

from collections.abc import Collection, Mapping
from importlib.metadata import entry_points
from typing import ClassVar, get_args
from urllib.parse import quote, urlencode

from msgspec import Struct
from yarl import URL

from broker.config.models import SECRET_NAME, ProviderConfig
from broker.errors import SetupError, suggest
from broker.executor import Api
from broker.providers.endpoints.framing import Framing, ServerSentEvents
from broker.providers.prices import ListPrice, find_listing, regional_factor
from broker.providers.request import ModelRequest, Outgoing
from broker.util.redaction import redact

__all__ = ["CredentialsError", "Endpoint", "Framing", "HttpRequest", "ModelRequest", "Outgoing"]

MAKERS_FORMATS = {
    "claude": ("anthropic",),
    "gemini": ("gemini", "openai-chat"),
    "gpt": ("openai-chat", "openai-responses"),
}


class CredentialsError(Exception):
    """No credentials could be had for a call, so it was not sent."""


class HttpRequest(Struct):
    """A POST that is ready to send. Its address is percent-encoded, and goes out as it is."""

    url: str
    headers: dict[str, str]
    pieces: list[bytes]
    renamed: Mapping[str, str] | None = None

    @property
    def body(self) -> bytes:
        return b"".join(self.pieces)

    def redact(self, text: str) -> str:
        """Also masks a token that was fetched for this call, which the config does not know."""
        return redact(text, [value for name, value in self.headers.items() if SECRET_NAME.search(name)])


class Endpoint:
    """One provider's server. As it stands, it takes a format as the vendor defines it: under `base_url`, with a key."""

    apis: ClassVar[Collection[Api]] = get_args(Api)
    settings: ClassVar[Collection[str]] = ()
    """Which of `region`, `project` and `options` it reads."""
    credential_sets: ClassVar[Collection[set[str]]] = ()
    """Each combination of names that it takes under `credentials`."""
    has_makers_formats: ClassVar[bool] = False
    """It serves each maker's models only in that maker's formats."""

    def __init__(self, provider: ProviderConfig) -> None:
        """Raises `ValueError` for settings that cannot work. It runs at each reload, so it makes no connection."""
        self.provider = provider
        self._check_settings()
        self.base_url = str(URL(provider.base_url or self.default_base_url())).rstrip("/")
        self.key = provider.api_key.get_secret_value() if provider.api_key else ""
        self.credentials = {name: value.get_secret_value() for name, value in provider.credentials.items()}
        self.headers = {name.lower(): value.get_secret_value() for name, value in provider.headers.items()}
        self.query = {name: value.get_secret_value() for name, value in provider.query.items()}

    def default_base_url(self) -> str:
        raise ValueError("base_url: give the provider's address.")

    def apis_of(self, name: str) -> list[Api]:
        """Those of the provider's formats that this model takes. A call in any other is translated."""
        if self.has_makers_formats:
            for family, apis in MAKERS_FORMATS.items():
                if family in name.lower() and (served := [api for api in self.provider.api if api in apis]):
                    return served
        return self.provider.api

    def route(self, request: ModelRequest, outgoing: Outgoing) -> Outgoing:
        """The path, body and headers as this server takes them. It must not change its arguments."""
        return outgoing

    async def authenticate(self, request: ModelRequest, call: HttpRequest) -> None:
        """Adds to the headers of a call that is otherwise final. It runs for each try. Raises `CredentialsError`."""
        if self.key:
            call.headers |= request.format.key_headers(self.key)

    def framing(self, content_type: str) -> Framing:
        return ServerSentEvents()

    def list_price(self, name: str) -> ListPrice | None:
        """For the model that the provider knows by this name."""
        listing = find_listing(name, self.base_url)
        return ListPrice(listing, regional_factor(listing, self.base_url)) if listing else None

    async def prepare(self, request: ModelRequest, outgoing: Outgoing) -> HttpRequest:
        if self.headers:
            outgoing = Outgoing(outgoing.path, outgoing.body, self._with_own_headers(outgoing.headers))
        outgoing = self.route(request, outgoing)
        url, headers = self.base_url + outgoing.path, {"content-type": "application/json", **outgoing.headers}
        if self.query:
            url += ("&" if "?" in url else "?") + urlencode(self.query, quote_via=quote)
        call = HttpRequest(url, headers, request.pieces(outgoing.body), outgoing.renamed)
        await self.authenticate(request, call)
        return call

    def _with_own_headers(self, given: dict[str, str]) -> dict[str, str]:
        """The configured ones win, except that a caller keeps the betas which its request relies on."""
        headers = given | self.headers
        if "anthropic-beta" in given and "anthropic-beta" in self.headers:
            headers["anthropic-beta"] += "," + given["anthropic-beta"]
        return headers

    def _check_settings(self) -> None:
        provider = self.provider
        kind = f"`cloud: {provider.cloud}`" if provider.cloud else "a provider with no `cloud`"
        if unserved := [api for api in provider.api if api not in self.apis]:
            raise ValueError(f"api: {kind} does not serve {unserved[0]}. Choose from {', '.join(self.apis)}.")
        for name in ("region", "project", "options"):
            if getattr(provider, name) and name not in self.settings:
                raise ValueError(f"{name}: {kind} has no use for it. Remove it.")
        if provider.credentials and provider.api_key:
            raise ValueError("credentials: give these or api_key, and not both.")
        if provider.credentials and set(provider.credentials) not in self.credential_sets:
            choices = " or ".join("{" + ", ".join(sorted(names)) + "}" for names in self.credential_sets)
            raise ValueError(f"credentials: {kind} takes {choices or 'only api_key'}.")


def load_endpoint(name: str, provider: ProviderConfig) -> Endpoint:
    kind = Endpoint
    if provider.cloud:
        installed = entry_points(group="broker.providers")
        if provider.cloud not in installed.names:
            hint = suggest(provider.cloud, installed.names)
            raise SetupError(f"providers.{name}.cloud: no provider plugin {provider.cloud!r} is installed. {hint}")
        kind = installed[provider.cloud].load()
    try:
        return kind(provider)
    except ValueError as error:
        raise SetupError(f"providers.{name}.{error}") from None
