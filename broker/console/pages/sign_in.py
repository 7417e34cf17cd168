"""The ways in and out."""

import secrets
from collections.abc import Awaitable
from urllib.parse import quote, unquote

from starlette.responses import Response

from broker.console.context import SESSION_COOKIE, PageContext, local_path, page, redirect
from broker.errors import BrokerError
from broker.identity import digest, state_of

ATTEMPT_S = 600
CALLBACK = "/sign-in/callback"


@page("GET /")
async def home(context: PageContext) -> Response:
    if (await context.services.approvals.count(context.caller)).pending:
        return redirect("/approvals")
    return redirect("/spend" if context.may("read", "spend/*") else "/tasks")


@page("GET /sign-in", public=True)
async def show(context: PageContext) -> Response:
    return await _form(context, context.query.get("next", ""))


@page("POST /sign-in", public=True)
async def with_key(context: PageContext) -> Response:
    return await _enter(context, context.services.sign_ins.open_with_key(context.field("key")), context.field("next"))


@page("GET /sign-in/link", public=True)
async def with_link(context: PageContext) -> Response:
    opening = context.services.sign_ins.open_with_link(context.query.get("code", ""))
    return await _enter(context, opening, context.query.get("next", ""))


@page("GET /sign-in/provider", public=True)
async def to_provider(context: PageContext) -> Response:
    secret, target = secrets.token_hex(32), local_path(context.query.get("next", ""))
    sign_ins, callback = context.services.sign_ins, context.origin + CALLBACK
    response = redirect(await sign_ins.provider_address(secret, callback, for_device=_is_for_device(target)))
    context.set_cookie(response, attempt_cookie(state_of(secret)), f"{secret}.{quote(target, safe='')}", ATTEMPT_S)
    return response


@page(f"GET {CALLBACK}", public=True)
async def from_provider(context: PageContext) -> Response:
    state = context.query.get("state", "")
    secret, _, quoted = context.cookie(attempt_cookie(state)).partition(".")
    target = unquote(quoted)
    if code := context.query.get("code"):
        opening = context.services.sign_ins.open_with_provider(
            secret, context.origin + CALLBACK, state, code, cookie=context.token, for_device=_is_for_device(target)
        )
        response = await _enter(context, opening, target)
    else:
        response = await _form(context, target, "The identity provider did not sign you in. Try again.")
    context.set_cookie(response, attempt_cookie(state), "", 0)
    return response


def attempt_cookie(state: str) -> str:
    """Each attempt has its own, so that several tabs can be away at once."""
    return f"broker_attempt_{digest(state)[:16]}"


def _is_for_device(target: str) -> bool:
    return target.partition("?")[0] == "/device"


@page("POST /sign-out", counted=False)
async def sign_out(context: PageContext) -> Response:
    await context.services.sign_ins.close(context.caller)
    context.set_cookie(response := redirect("/sign-in"), SESSION_COOKIE, "", 0)
    return response


async def _enter(context: PageContext, opening: Awaitable[str], target: str) -> Response:
    try:
        token = await opening
    except BrokerError as error:
        return await _form(context, target, error.detail)
    context.set_cookie(response := redirect(local_path(target)), SESSION_COOKIE, token)
    return response


async def _form(context: PageContext, target: str, problem: str | None = None) -> Response:
    oidc = context.services.runtime.config.oidc
    shown = {"target": local_path(target), "problem": problem, "has_provider": bool(oidc and oidc.client_id)}
    return await context.render("sign_in", 401 if problem else 200, **shown)
