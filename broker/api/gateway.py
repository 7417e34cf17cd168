"""Claude Code's gateway protocol, so that its own `/login` works, and what `broker launch` asks at its start."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Send
from starlette.types import Scope as AsgiScope

from broker.api.http import error_response
from broker.api.llm_callers import token_of
from broker.api.wording import public_url
from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import Caller
from broker.laptop.agents import claude
from broker.providers.formats import FORMATS
from broker.scope import CallScope
from broker.services import Services, laptops
from broker.services.laptops import Standing
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.money import NANO

PERIODS = {"day": "daily", "week": "weekly", "month": "monthly", "total": "monthly"}
THRESHOLDS = (0.95, 0.75)
NANO_PER_CENT = NANO // 100

Handler = Callable[[Services, Request, Caller, CallScope], Awaitable[Json]]


def routes(services: Services, llm_routes: Sequence[Route]) -> list[Route]:
    def route(path: str, handler: Handler) -> Route:
        async def respond(request: Request) -> Response:
            try:
                caller = await services.authority.authenticate(token_of(request.headers))
                scope = services.authority.scope_of(caller, request.headers.get("broker-team"))
                answer = await handler(services, request, caller, scope)
            except BrokerError as error:
                return error_response(error, dumps(FORMATS["anthropic"].error(error)))
            return JSONResponse(answer, headers={"Cache-Control": "no-store"})

        return Route(path, respond)

    meter = {route.path: route.app for route in llm_routes}
    return [
        Route("/v1/messages", WithBudgetHeaders(services, meter["/llm/v1/messages"]), methods=["POST"]),
        Route("/v1/messages/count_tokens", meter["/llm/v1/messages/count_tokens"], methods=["POST"]),
        route("/v1/models", _models),
        route("/managed/settings", _settings),
        route("/managed/agents/{agent}", _offer),
        route("/api/oauth/usage", _usage),
    ]


async def _offer(services: Services, request: Request, caller: Caller, scope: CallScope) -> Json:
    return await laptops.offer(services, scope, request.path_params["agent"], request.query_params.get("model"))


async def _models(services: Services, request: Request, caller: Caller, scope: CallScope) -> Json:
    names = (await laptops.offer(services, scope, "claude"))["models"]
    return {"data": [{"type": "model", "id": name, "display_name": name} for name in names], "has_more": False}


async def _settings(services: Services, request: Request, caller: Caller, scope: CallScope) -> Json:
    if not caller.sign_in_id:
        raise BrokerError(404, "no_managed_settings", "Managed settings are only for a device that has signed in.")
    env = claude.model_env(await laptops.offer(services, scope, "claude"))
    env |= {"ANTHROPIC_CUSTOM_HEADERS": "Broker-Hook: 1", "CLAUDE_CODE_ENABLE_GATEWAY_MODEL_DISCOVERY": "1"}
    hook_url = f"{public_url(services, request)}/llm/hooks/claude"
    hooks = claude.gate_hook(hook_url, services.devices.hook_token(caller.sign_in_id))
    settings = {"env": env, "hooks": hooks, "disableAllHooks": False}
    canonical = json.dumps(settings, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    checksum = f"sha256:{hashlib.sha256(canonical.encode()).hexdigest()}"
    return {"uuid": caller.sign_in_id, "checksum": checksum, "settings": settings}


async def _usage(services: Services, request: Request, caller: Caller, scope: CallScope) -> Json:
    if not (standings := await laptops.standings(services.store, scope)):
        return {"limits": []}
    fullest = standings[0]
    cents = {"monthly_limit": fullest.limit / NANO_PER_CENT, "used_credits": fullest.spent / NANO_PER_CENT}
    limits = [
        {
            "kind": "spend",
            "group": PERIODS[standing.per],
            "percent": round(100 * standing.used),
            "resets_at": standing.ends_ms and clock.to_iso(standing.ends_ms),
            "severity": "normal",
            "is_active": standing is fullest,
        }
        for standing in standings
    ]
    extra = {"is_enabled": True, **cents, "utilization": round(100 * fullest.used), "currency": "USD"}
    return {"extra_usage": extra, "limits": limits}


class WithBudgetHeaders:
    """The meter's route, with the headers from which Claude Code warns that a budget is running out."""

    def __init__(self, services: Services, meter: ASGIApp) -> None:
        self._services, self._meter = services, meter

    async def __call__(self, asgi: AsgiScope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            scope = asgi.get("caller_scope") if message.get("status") == 200 else None
            if scope and (standings := await laptops.standings(self._services.store, scope)):
                message["headers"] = [*message["headers"], *_budget_headers(standings[0])]
            await send(message)

        await self._meter(asgi, receive, send_with_headers)


def _budget_headers(fullest: Standing) -> list[tuple[bytes, bytes]]:
    passed = next((threshold for threshold in THRESHOLDS if fullest.used >= threshold), None)
    status, reset_s = "allowed_warning" if passed else "allowed", fullest.ends_ms and fullest.ends_ms // 1000
    values = {
        "status": status,
        "representative-claim": "overage",
        "overage-status": status,
        # At 1 it would take the budget for spent.
        "overage-utilization": f"{min(fullest.used, 0.99):.2f}",
        "overage-surpassed-threshold": passed,
        "reset": reset_s,
        "overage-reset": reset_s,
    }
    return [(f"anthropic-ratelimit-unified-{name}".encode(), str(v).encode()) for name, v in values.items() if v]
