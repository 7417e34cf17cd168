"""The broker as an authorization server for devices: RFC 8414, 8628 and 7009. Unknown parameters are ignored."""

from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from broker.api.http import read_body
from broker.api.wording import public_url
from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import people
from broker.identity.devices import CODE_LIFETIME_S
from broker.services import Services

DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
POLL_INTERVAL_S = 2
MAX_FORM_BYTES = 2**20
NO_STORE = {"Cache-Control": "no-store"}

Handler = Callable[[Services, Request, dict[str, str]], Awaitable[Json]]


def routes(services: Services) -> list[Route]:
    def route(method: str, path: str, handler: Handler) -> Route:
        async def respond(request: Request) -> Response:
            try:
                form = dict(parse_qsl((await read_body(request, MAX_FORM_BYTES)).decode(errors="replace")))
                return JSONResponse(await handler(services, request, form), headers=NO_STORE)
            except BrokerError as error:
                code = "slow_down" if error.status == 429 else error.code
                return JSONResponse({"error": code, "error_description": error.detail}, error.status, NO_STORE)

        return Route(path, respond, methods=[method])

    return [
        route("GET", "/.well-known/oauth-authorization-server", _metadata),
        route("POST", "/oauth/device_authorization", _start),
        route("POST", "/oauth/token", _token),
        route("POST", "/oauth/revoke", _revoke),
    ]


async def _metadata(services: Services, request: Request, form: dict[str, str]) -> Json:
    base = public_url(services, request)
    return {
        "issuer": base,
        "device_authorization_endpoint": f"{base}/oauth/device_authorization",
        "token_endpoint": f"{base}/oauth/token",
        "revocation_endpoint": f"{base}/oauth/revoke",
        "grant_types_supported": [DEVICE_GRANT, "refresh_token"],
        "response_types_supported": [],
        "token_endpoint_auth_methods_supported": ["none"],
        "revocation_endpoint_auth_methods_supported": ["none"],
    }


async def _start(services: Services, request: Request, form: dict[str, str]) -> Json:
    # Claude Code sends no client_id, and names itself in `surface`.
    client = form.get("surface") or form.get("client_id", "")
    device_code, user_code = await services.devices.start(client, request.client.host if request.client else "")
    page = f"{public_url(services, request)}/device"
    return {
        "device_code": device_code,
        "user_code": user_code,
        "verification_uri": page,
        "verification_uri_complete": f"{page}?user_code={user_code}",
        "expires_in": CODE_LIFETIME_S,
        "interval": POLL_INTERVAL_S,
    }


async def _token(services: Services, request: Request, form: dict[str, str]) -> Json:
    if form.get("grant_type") == DEVICE_GRANT:
        tokens = await services.devices.collect(form.get("device_code", ""))
    elif form.get("grant_type") == "refresh_token":
        tokens = await services.devices.renew(form.get("refresh_token", ""))
    else:
        raise BrokerError(
            400, "unsupported_grant_type", f"Send a form with grant_type {DEVICE_GRANT} or refresh_token."
        )
    return {
        "access_token": tokens.access_token,
        "token_type": "Bearer",
        "expires_in": tokens.expires_in_s,
        "refresh_token": tokens.refresh_token,
        # Claude Code shows it, so that the person can see whose account has confirmed the code.
        "email": tokens.principal.removeprefix(people.PREFIX),
    }


async def _revoke(services: Services, request: Request, form: dict[str, str]) -> Json:
    await services.devices.revoke(form.get("token", ""))
    return {}
