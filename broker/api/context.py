"""What every handler is given."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from broker.api.wording import public_url
from broker.identity import Caller
from broker.services import Services


@dataclass(slots=True)
class RequestContext:
    """One authenticated request."""

    services: Services
    caller: Caller
    request: Request
    query: Any = None
    body: Any = None
    """Like `query`, it has been checked against the schema that a REST route declares."""
    has_hung_up: bool = False
    """The caller closed the connection before it had its answer. A broker that shuts down does not set this."""
    turns: AsyncExitStack | None = None
    """What a large body holds."""

    async def drop_body(self) -> None:
        """Call it before a long wait, so that a large body leaves memory and the next one can come in."""
        self.body = None
        if self.turns:
            await self.turns.aclose()

    def __getitem__(self, path_parameter: str) -> str:
        return str(self.request.path_params[path_parameter])

    @property
    def base_url(self) -> str:
        return public_url(self.services, self.request)

    @property
    def team(self) -> str | None:
        """For a caller in several teams, whose client can set a header more easily than a field."""
        return self.request.headers.get("broker-team")

    @staticmethod
    def of(request: Request) -> "RequestContext":
        context: RequestContext = request.scope["context"]
        return context
