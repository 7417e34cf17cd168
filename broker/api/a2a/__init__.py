"""`/a2a`: the broker as an A2A agent. It needs the extra `a2a`."""

import hashlib
from functools import cache
from importlib.util import find_spec

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from broker.api.a2a import long_texts
from broker.api.a2a.card import card
from broker.api.http import credential
from broker.api.jsonrpc import SdkEndpoint
from broker.api.uploads import at
from broker.api.wording import public_url
from broker.errors import BrokerError
from broker.executor import Json
from broker.services import Services
from broker.util.jsontext import encode

CARD_PATH = "/.well-known/agent-card.json"
CARD_MAX_AGE_S = 300
SENDING = ("SendMessage", "SendStreamingMessage", "message/send", "message/stream")


def routes(services: Services) -> list[Route]:
    async def show_card(request: Request) -> Response:
        """Playbooks are the company's own business, so only a caller with a key sees them."""
        key = credential(request.headers)
        playbooks = services.outcomes.playbooks(await services.authority.authenticate(key)) if key else []
        content = encode(card(public_url(services, request), playbooks))
        headers = {
            "Cache-Control": f"{'private' if key else 'public'}, max-age={CARD_MAX_AGE_S}",
            "ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"',
            "Vary": "Authorization, X-Api-Key",
        }
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type="application/json")

    endpoint = A2aEndpoint(services, f"{__name__}.server")
    return [
        Route("/a2a", endpoint, methods=["POST"]),
        # A client that takes the card's address for a base adds the slash, and follows no redirect.
        Route("/a2a/", endpoint, methods=["POST"]),
        Route(CARD_PATH, show_card),
        Route(f"/a2a{CARD_PATH}", show_card),
    ]


class A2aEndpoint(SdkEndpoint):
    def check(self, request: Request) -> None:
        if not _is_installed():
            detail = "This broker lacks the A2A SDK. Its operator can run `pip install '.[a2a]'` in a clone."
            raise BrokerError(503, "a2a_missing", detail)

    def archive_at(self, message: Json) -> object:
        options = at(message, "params", "message", "metadata", "broker") or at(message, "params", "metadata", "broker")
        return at(options, "workspace", "archive")

    def set_aside(self, message: Json) -> object:
        return long_texts.take_out(message) if message.get("method") in SENDING else None


@cache
def _is_installed() -> bool:
    return find_spec("a2a") is not None
