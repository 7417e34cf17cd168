"""What every handler is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from broker.api import bodies, uploads
from broker.api.wording import public_url
from broker.executor import Json
from broker.identity import Caller
from broker.journal.archives import Upload
from broker.services import Services
from broker.util.jsontext import parse_object


@dataclass(slots=True)
class RequestContext:
    """One authenticated request."""

    services: Services
    caller: Caller
    request: Request
    query: Any = None
    body: Any = None
    """On REST it has been checked against the route's schema, as `query` has. On JSON-RPC it is what was set aside."""
    has_hung_up: bool = False
    """The caller closed the connection before it had its answer. A broker that shuts down does not set this."""
    large_body: bodies.LargeBody | None = None

    async def read_json(self, archive_at: uploads.Place | None) -> Json:
        """Call `drop_body` in the end. With `archive_at`, hand `upload` to admission along with the request."""
        if isinstance(body := await bodies.receive(self.request), bytes):
            return parse_object(body)
        self.large_body = body
        return await body.parse(archive_at)

    @property
    def upload(self) -> Upload | None:
        return self.large_body.upload if self.large_body else None

    async def drop_body(self) -> None:
        """Call it before a long wait, so that a large body leaves memory and the next one can come in."""
        large, self.body, self.large_body = self.large_body, None, None
        if large:
            await large.close()

    def __getitem__(self, path_parameter: str) -> str:
        return str(self.request.path_params[path_parameter])

    @property
    def base_url(self) -> str:
        return public_url(self.services, self.request)

    @property
    def team(self) -> str | None:
        """For a caller in several teams, whose client can set a header more easily than a field."""
        return self.request.headers.get("broker-team")

    def trace_headers(self, metadata: Mapping[str, Any]) -> Mapping[str, str]:
        """A JSON-RPC message can carry its own trace, which wins over that of the HTTP request."""
        own = {name: value for name in ("traceparent", "tracestate") if isinstance(value := metadata.get(name), str)}
        return own or self.request.headers

    @staticmethod
    def of(request: Request) -> "RequestContext":
        context: RequestContext = request.scope["context"]
        return context
