"""Azure OpenAI and Microsoft Foundry. A model's name there is that of its deployment."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from broker.config.models import ProviderConfig
from broker.providers.endpoints import Endpoint, HttpRequest
from broker.providers.endpoints.credentials import Renewed, require_library
from broker.providers.prices import ListPrice, find_listing
from broker.providers.request import ModelRequest, Outgoing

if TYPE_CHECKING:
    from azure.core.credentials import TokenCredential

SCOPE = "https://ai.azure.com/.default"
# By this address the price list knows Azure, also where a gateway stands in front.
LISTED_URL = "https://any.openai.azure.com"
_FORMAT_PATH = re.compile(r"(/anthropic|/openai)?(/v1)?$")


class AzureEndpoint(Endpoint):
    """`cloud: azure`."""

    apis = ("openai-chat", "openai-responses", "anthropic")
    has_makers_formats = True
    credential_sets = (
        {"tenant_id", "client_id", "client_secret"},
        {"tenant_id", "client_id", "client_secret", "authority"},
    )

    def __init__(self, provider: ProviderConfig) -> None:
        super().__init__(provider)
        # The dated API has each deployment at an address of its own.
        self._is_dated = "/openai/deployments/" in self.base_url
        if self._is_dated and "api-version" not in provider.query:
            raise ValueError("query: this address needs {api-version: DATE}. Or end base_url in /openai/v1.")
        if not self._is_dated:
            self.base_url = _FORMAT_PATH.sub("", self.base_url, count=1)
        if not self.key:
            require_library("azure.identity", "azure")
        self._token = Renewed(lambda: self._source.get_token(SCOPE).token)

    def default_base_url(self) -> str:
        raise ValueError("base_url: give the resource's address, such as https://NAME.openai.azure.com/openai/v1.")

    def route(self, request: ModelRequest, outgoing: Outgoing) -> Outgoing:
        prefix = "" if self._is_dated else "/anthropic" if request.format.api == "anthropic" else "/openai/v1"
        return Outgoing(prefix + outgoing.path, outgoing.body, outgoing.headers)

    async def authenticate(self, request: ModelRequest, call: HttpRequest) -> None:
        if self.key and request.format.api == "anthropic":
            call.headers |= {"x-api-key": self.key, "api-key": self.key}
        elif self.key and self._is_dated:
            call.headers["api-key"] = self.key
        else:
            call.headers["authorization"] = f"Bearer {self.key or await self._token.get()}"

    def list_price(self, name: str) -> ListPrice | None:
        listing = find_listing(name, LISTED_URL)
        return ListPrice(listing) if listing else None

    @cached_property
    def _source(self) -> "TokenCredential":
        from azure.identity import ClientSecretCredential, DefaultAzureCredential

        if not (given := self.credentials):
            return DefaultAzureCredential()
        return ClientSecretCredential(
            given["tenant_id"],
            given["client_id"],
            given["client_secret"],
            authority=given.get("authority"),
            # Discovery would ask the public cloud to vouch for a private one.
            disable_instance_discovery="authority" in given,
        )
