"""`/a2a`: the broker as an A2A agent. It needs the extra `a2a`."""

from functools import cache
from importlib.util import find_spec

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from broker.api.a2a.card import card
from broker.api.http import credential
from broker.api.jsonrpc import SdkEndpoint
from broker.api.wording import public_url
from broker.errors import BrokerError
from broker.services import Services

CARD_PATH = "/.well-known/agent-card.json"


def routes(services: Services) -> list[Route]:
    async def show_card(request: Request) -> Response:
        """Playbooks are the company's own business, so only a caller with a key sees them."""
        key = credential(request.headers)
        playbooks = services.outcomes.playbooks(await services.authority.authenticate(key)) if key else []
        return JSONResponse(card(public_url(services, request), playbooks), headers={"Cache-Control": "private"})

    endpoint = A2aEndpoint(services, f"{__name__}.server")
    return [
        Route("/a2a", endpoint, methods=["POST"]),
        Route(CARD_PATH, show_card),
        Route(f"/a2a{CARD_PATH}", show_card),
    ]


class A2aEndpoint(SdkEndpoint):
    def check(self, request: Request) -> None:
        if not _is_installed():
            detail = "This broker lacks the A2A SDK. Its operator can run `pip install '.[a2a]'` in a clone."
            raise BrokerError(503, "a2a_missing", detail)


@cache
def _is_installed() -> bool:
    return find_spec("a2a") is not None
