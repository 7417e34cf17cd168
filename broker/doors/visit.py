from dataclasses import dataclass

from starlette.requests import Request

from broker.doors.wording import public_url
from broker.identity import Caller
from broker.services import Services


@dataclass(slots=True)
class Visit:
    """One authenticated request."""

    services: Services
    caller: Caller
    request: Request
    has_hung_up: bool = False
    """The caller closed the connection before it had its answer. A broker that shuts down does not set this."""

    @property
    def base_url(self) -> str:
        return public_url(self.services, self.request)

    @property
    def team(self) -> str | None:
        """For a caller in several teams, whose client can set a header more easily than a field."""
        return self.request.headers.get("broker-team")

    @staticmethod
    def of(request: Request) -> "Visit":
        visit: Visit = request.scope["visit"]
        return visit
