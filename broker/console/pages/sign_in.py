"""The ways in and out."""

import re
import secrets
from collections.abc import Awaitable
from urllib.parse import quote, unquote

from starlette.responses import Response

from broker.console.visit import SESSION_COOKIE, Visit, page, redirect
from broker.errors import BrokerError

ATTEMPT_COOKIE, ATTEMPT_S = "broker_sign_in", 600
CALLBACK = "/sign-in/callback"


@page("GET /")
async def home(visit: Visit) -> Response:
    if (await visit.services.approvals.count(visit.caller)).pending:
        return redirect("/approvals")
    return redirect("/spend" if visit.may("read", "spend/*") else "/tasks")


@page("GET /sign-in", public=True)
async def show(visit: Visit) -> Response:
    return await _form(visit, visit.query.get("next", ""))


@page("POST /sign-in", public=True)
async def with_key(visit: Visit) -> Response:
    return await _enter(visit, visit.services.sessions.open_with_key(visit.field("key")), visit.field("next"))


@page("GET /sign-in/link", public=True)
async def with_link(visit: Visit) -> Response:
    opening = visit.services.sessions.open_with_link(visit.query.get("code", ""))
    return await _enter(visit, opening, visit.query.get("next", ""))


@page("GET /sign-in/provider", public=True)
async def to_provider(visit: Visit) -> Response:
    secret, target = secrets.token_hex(32), _local(visit.query.get("next", ""))
    response = redirect(await visit.services.sessions.provider_address(secret, visit.origin + CALLBACK))
    visit.set_cookie(response, ATTEMPT_COOKIE, f"{secret}.{quote(target, safe='')}", ATTEMPT_S)
    return response


@page(f"GET {CALLBACK}", public=True)
async def from_provider(visit: Visit) -> Response:
    secret, _, target = visit.cookie(ATTEMPT_COOKIE).partition(".")
    if code := visit.query.get("code"):
        state = visit.query.get("state", "")
        opening = visit.services.sessions.open_with_provider(secret, visit.origin + CALLBACK, state, code)
        response = await _enter(visit, opening, unquote(target))
    else:
        response = await _form(visit, unquote(target), "The identity provider did not sign you in. Try again.")
    visit.set_cookie(response, ATTEMPT_COOKIE, "", 0)
    return response


@page("POST /sign-out")
async def sign_out(visit: Visit) -> Response:
    await visit.services.sessions.close(visit.token)
    visit.set_cookie(response := redirect("/sign-in"), SESSION_COOKIE, "", 0)
    return response


async def _enter(visit: Visit, opening: Awaitable[str], target: str) -> Response:
    try:
        token = await opening
    except BrokerError as error:
        return await _form(visit, target, error.detail)
    visit.set_cookie(response := redirect(_local(target)), SESSION_COOKIE, token)
    return response


async def _form(visit: Visit, target: str, problem: str | None = None) -> Response:
    oidc = visit.services.live.config.oidc
    shown = {"target": _local(target), "problem": problem, "has_provider": bool(oidc and oidc.client_id)}
    return await visit.render("sign_in", 401 if problem else 200, **shown)


def _local(target: str) -> str:
    """A sign-in link must not lead on to another site."""
    return target if re.fullmatch(r"/[a-z][!-~]{0,1000}", target) else "/"
