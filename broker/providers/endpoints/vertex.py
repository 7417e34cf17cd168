"""Google's Vertex AI: Claude, Gemini, and OpenAI's formats."""

import re
from fractions import Fraction
from functools import cached_property
from typing import Any
from urllib.parse import quote

from broker.config.models import ProviderConfig
from broker.providers.endpoints import Endpoint, HttpRequest
from broker.providers.endpoints.anthropic_version import with_version_in_body
from broker.providers.endpoints.credentials import Renewed, require_library
from broker.providers.prices import REGIONAL_FACTOR, ListPrice, find_listing
from broker.providers.request import ModelRequest, Outgoing

GLOBAL_URL = "https://aiplatform.googleapis.com"
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
COUNTED_FIELDS = ("contents", "systemInstruction", "tools", "generationConfig")
# Claude costs more outside the global region from version 4.5 on.
_HAS_REGIONAL_PRICE = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])")
_API_VERSION = re.compile(r"/v1(beta1)?$")


class VertexEndpoint(Endpoint):
    """`cloud: vertex`."""

    settings = ("region", "project")
    has_makers_formats = True
    credential_sets = ({"file"},)

    def __init__(self, provider: ProviderConfig) -> None:
        if not provider.project:
            raise ValueError("project: give the id of the Google Cloud project.")
        if not provider.region:
            raise ValueError("region: give Vertex's location, such as global or europe-west1.")
        super().__init__(provider)
        self.base_url = _API_VERSION.sub("", self.base_url)
        self._location = f"/projects/{provider.project}/locations/{provider.region}"
        if not self.key:
            require_library("google.auth", "google")
        self._token_headers = Renewed(self._new_token_headers)

    def default_base_url(self) -> str:
        region = self.provider.region
        if region in ("us", "eu"):
            return f"https://aiplatform.{region}.rep.googleapis.com"
        return GLOBAL_URL if region == "global" else f"https://{region}-aiplatform.googleapis.com"

    def route(self, request: ModelRequest, outgoing: Outgoing) -> Outgoing:
        body = outgoing.body
        match request.format.api:
            case "anthropic":
                outgoing = with_version_in_body(outgoing, "vertex-2023-10-16")
                body = outgoing.body
                is_count = outgoing.path.endswith("/count_tokens")
                model = "count-tokens" if is_count else quote(body.pop("model"), safe="@")
                method = "streamRawPredict" if body.get("stream") and not is_count else "rawPredict"
                path = f"/v1{self._location}/publishers/anthropic/models/{model}:{method}"
            case "gemini":
                path = f"/v1beta1{self._location}/publishers/google{outgoing.path.removeprefix('/v1beta')}"
                if path.endswith(":countTokens") and isinstance(whole := body.get("generateContentRequest"), dict):
                    body = {name: whole[name] for name in COUNTED_FIELDS if name in whole}
            case "openai-responses":
                path = f"/v1{self._location}/publishers/openai/v1{outgoing.path}"
            case _:
                path = f"/v1{self._location}/endpoints/openapi{outgoing.path}"
        return Outgoing(path, body, outgoing.headers)

    async def authenticate(self, request: ModelRequest, call: HttpRequest) -> None:
        call.headers |= {"x-goog-api-key": self.key} if self.key else await self._token_headers.get()

    def list_price(self, name: str) -> ListPrice | None:
        listing = find_listing(name.removeprefix("google/").partition("@")[0], GLOBAL_URL)
        if listing is None:
            return None
        is_dearer = self.provider.region != "global" and _HAS_REGIONAL_PRICE.match(listing.id)
        return ListPrice(listing, REGIONAL_FACTOR if is_dearer else Fraction(1))

    def _new_token_headers(self) -> dict[str, str]:
        from google.auth.transport.requests import Request

        if not self._source.valid:
            self._source.refresh(Request())
        headers: dict[str, str] = {}
        self._source.apply(headers)
        return headers

    @cached_property
    def _source(self) -> Any:
        import google.auth

        if file := self.credentials.get("file"):
            return google.auth.load_credentials_from_file(file, SCOPES)[0]  # type: ignore[no-untyped-call]
        return google.auth.default(SCOPES)[0]
