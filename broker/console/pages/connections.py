"""Connecting one's own account at a connector."""

import hmac
import secrets

from starlette.responses import Response

from broker.console.context import PageContext, page, redirect
from broker.console.pages.sign_in import ATTEMPT_S, attempt_cookie
from broker.identity import digest, state_of
from broker.schemas.people import ConnectionQuery


def link_proof(context: PageContext) -> str:
    """A form may not lead to another site, so connecting starts with a link. This shows that the link is our page's."""
    return digest(f"connect:{context.token}")


@page("GET /connections/{name}/connect")
async def connect(context: PageContext) -> Response:
    if not hmac.compare_digest(context.query.get("proof", "").encode(), link_proof(context).encode()):
        return redirect("/account")
    secret = _bound(context, kept := secrets.token_hex(32))
    address = await context.services.connections.address(context.caller, context["name"], secret, _callback(context))
    context.set_cookie(response := redirect(address), attempt_cookie(state_of(secret)), kept, ATTEMPT_S)
    return response


@page("GET /connections/{name}/callback")
async def from_connector(context: PageContext) -> Response:
    cookie = attempt_cookie(context.query.get("state", ""))
    secret = _bound(context, context.cookie(cookie)) if context.cookie(cookie) else ""
    connections = context.services.connections
    await connections.connect(context.caller, context["name"], secret, _callback(context), context.query)
    context.set_cookie(response := redirect("/account", done="connected"), cookie, "", 0)
    return response


@page("POST /connections/{name}/end")
async def disconnect(context: PageContext) -> Response:
    await context.services.connections.end(context.caller, context["name"], ConnectionQuery())
    return redirect("/account", done="disconnected")


def _bound(context: PageContext, kept: str) -> str:
    """An answer counts only for the person and the connector that it was asked for."""
    return f"{kept} {context['name']} {context.caller.principal}"


def _callback(context: PageContext) -> str:
    return f"{context.origin}/connections/{context['name']}/callback"
