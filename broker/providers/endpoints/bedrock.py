"""Amazon Bedrock: Claude through InvokeModel or, at the mantle host, unchanged; and OpenAI's formats."""

import re
from base64 import b64encode
from functools import cached_property
from typing import Any
from urllib.parse import quote

from broker.config.models import ProviderConfig
from broker.providers.endpoints import Endpoint, HttpRequest, eventstream
from broker.providers.endpoints.anthropic_version import with_version_in_body
from broker.providers.endpoints.credentials import Renewed, require_library
from broker.providers.endpoints.framing import Framing
from broker.providers.formats.base import count
from broker.providers.prices import ListPrice, listings_of, without_date
from broker.providers.request import ModelRequest, Outgoing

MANTLE = "bedrock-mantle"
# CountTokens refuses a request that could not be run, such as one with no cap.
COUNTING_CAP = 1024
_FORMAT_PATH = re.compile(r"(/anthropic|/openai)?(/v1)?$")
_PROFILE = re.compile(r"^(global|regional|us|eu|apac|au|jp|ca|in)\.")
_MODEL_VERSION = re.compile(r"(-v\d+(:\d+)?|-\d+:\d+)$")


class BedrockEndpoint(Endpoint):
    """`cloud: bedrock`."""

    apis = ("anthropic", "openai-chat", "openai-responses")
    settings = ("region",)
    has_makers_formats = True
    credential_sets = (
        {"profile"},
        {"access_key_id", "secret_access_key"},
        {"access_key_id", "secret_access_key", "session_token"},
    )

    def __init__(self, provider: ProviderConfig) -> None:
        if not provider.region:
            raise ValueError("region: give Bedrock's region, such as us-east-1.")
        super().__init__(provider)
        self.base_url = _FORMAT_PATH.sub("", self.base_url, count=1)
        self._is_mantle = MANTLE in self.base_url
        if not self.key:
            require_library("botocore", "aws")
        self._signer = Renewed(self._new_signer)

    def default_base_url(self) -> str:
        return f"https://bedrock-runtime.{self.provider.region}.amazonaws.com"

    def route(self, request: ModelRequest, outgoing: Outgoing) -> Outgoing:
        if request.format.api != "anthropic":
            return Outgoing("/openai/v1" + outgoing.path, outgoing.body, outgoing.headers)
        if self._is_mantle:
            return Outgoing("/anthropic" + outgoing.path, outgoing.body, outgoing.headers)
        outgoing = with_version_in_body(outgoing, "bedrock-2023-05-31")
        headers, body = outgoing.headers, outgoing.body
        model, is_streamed = "/model/" + quote(body.pop("model"), safe=":"), body.pop("stream", False)
        if betas := headers.pop("anthropic-beta", "").replace(",", " ").split():
            body["anthropic_beta"] = list(dict.fromkeys(betas))
        if not outgoing.path.endswith("/count_tokens"):
            return Outgoing(model + ("/invoke-with-response-stream" if is_streamed else "/invoke"), body, headers)
        body.setdefault("max_tokens", max(COUNTING_CAP, count(body, "thinking", "budget_tokens") + 1))
        wrapped = {"input": {"invokeModel": {"body": b64encode(request.encode(body)).decode()}}}
        return Outgoing(model + "/count-tokens", wrapped, headers, renamed={"inputTokens": "input_tokens"})

    async def authenticate(self, request: ModelRequest, call: HttpRequest) -> None:
        if self.key:
            call.headers["authorization"] = f"Bearer {self.key}"
            return
        signer = await self._signer.get()
        from botocore.awsrequest import AWSRequest

        signed = AWSRequest("POST", call.url, call.headers, call.body)
        signer.add_auth(signed)
        call.headers = dict(signed.headers)

    def framing(self, content_type: str) -> Framing:
        return eventstream.EventStream() if content_type == eventstream.CONTENT_TYPE else super().framing(content_type)

    def list_price(self, name: str) -> ListPrice | None:
        """The list has a model once for global routing, and once, dearer, for a region or a geography."""
        if (self.provider.region or "").startswith(("us-gov-", "cn-")):
            return None
        name = name.rpartition("/")[2]
        profile, model = "global." if name.startswith("global.") else "regional.", _PROFILE.sub("", name)
        listings = list(listings_of("aws"))
        # An exact version goes first, since two versions of one model can differ in price.
        for key in (str, _without_version):
            for wanted in (profile + model, model):
                if found := [listing for listing in listings if key(listing.id) == key(wanted)]:
                    return ListPrice(found[0]) if len(found) == 1 else None
        return None

    def _new_signer(self) -> Any:
        from botocore.auth import SigV4Auth

        service = MANTLE if self._is_mantle else "bedrock"
        return SigV4Auth(self._source.get_frozen_credentials(), service, self.provider.region)

    @cached_property
    def _source(self) -> Any:
        from botocore.credentials import Credentials
        from botocore.session import Session

        given = self.credentials
        if "access_key_id" in given:
            return Credentials(given["access_key_id"], given["secret_access_key"], given.get("session_token"))
        if found := Session(profile=given.get("profile")).get_credentials():
            return found
        raise LookupError("AWS has none for this machine or profile")


def _without_version(name: str) -> str:
    return without_date(_MODEL_VERSION.sub("", name))
