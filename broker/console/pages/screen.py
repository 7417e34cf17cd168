"""A task's screen: its page, its pictures, and a person's input."""

import zlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import aiohttp
from pydantic import BaseModel
from starlette.responses import Response

from broker.console.context import Handler, PageContext, page, redirect
from broker.errors import BrokerError

if TYPE_CHECKING:
    from broker.schemas.screens import ScreenState
    from broker.services.screens import Visit

FORWARDED = "broker-forwarded"
FORWARD_TIMEOUT_S = 150
PASSED_ON = ("cookie", "content-type", "broker-refresh", "x-forwarded-proto")
PASSED_BACK = ("content-type", "location", "screen-state", "screen-frame")


class _Position(BaseModel):
    after: int | None = None
    """The `Screen-Frame` of the picture that the page has."""


def _at_its_node(handler: Callable[[PageContext, "Visit"], Awaitable[Response]]) -> Handler:
    """Only the node that runs a task has its screen. That node checks the sign-in and the policy for itself."""

    async def handle(context: PageContext) -> Response:
        from broker.services import screens  # A broker without screens never needs it.

        visit = await screens.visit(context.services, context.caller, context["id"])
        if FORWARDED not in context.request.headers and (node := await visit.address_of_its_node()):
            return await _forward(context, node)
        return await handler(context, visit)

    return handle


@page("GET /tasks/{id}/screen", live=True)
@_at_its_node
async def show(context: PageContext, visit: "Visit") -> Response:
    state = await visit.watch()
    return await context.render("screen", state=state, version=_version(state))


@page("GET /tasks/{id}/screen/frame", counted=False)
@_at_its_node
async def next_frame(context: PageContext, visit: "Visit") -> Response:
    state, frame = await visit.next_frame(_Position.model_validate(context.filled("after")).after)
    headers = {"Screen-State": _version(state)}
    if frame is None:
        return Response(None, 204, headers)
    return Response(frame.jpeg, 200, headers | {"Screen-Frame": str(frame.checksum)}, "image/jpeg")


@page("POST /tasks/{id}/screen/take")
@_at_its_node
async def take(context: PageContext, visit: "Visit") -> Response:
    await visit.take()
    return redirect(f"/tasks/{context['id']}/screen")


@page("POST /tasks/{id}/screen/hand-back", counted=False)
@_at_its_node
async def hand_back(context: PageContext, visit: "Visit") -> Response:
    await visit.hand_back()
    return redirect(f"/tasks/{context['id']}")


@page("POST /tasks/{id}/screen/input", counted=False)
@_at_its_node
async def send_input(context: PageContext, visit: "Visit") -> Response:
    from broker.schemas.screens import ScreenInput

    await visit.send(ScreenInput.model_validate_json(context.field("input")))
    return Response(None, 204)


def _version(state: "ScreenState") -> str:
    return str(zlib.crc32(state.model_dump_json().encode()))


async def _forward(context: PageContext, node: str) -> Response:
    request = context.request
    headers = {name: request.headers[name] for name in PASSED_ON if name in request.headers} | {FORWARDED: "1"}
    url, body = f"{node}{request.url.path}?{request.url.query}", urlencode(context.form.multi_items()) or None
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(FORWARD_TIMEOUT_S)) as session,
            session.request(request.method, url, headers=headers, data=body, allow_redirects=False) as reply,
        ):
            kept = {name: reply.headers[name] for name in PASSED_BACK if name in reply.headers}
            return Response(await reply.read(), reply.status, kept)
    except (aiohttp.ClientError, TimeoutError):
        detail = "The node that runs this task does not answer at its cluster.node_url."
        raise BrokerError(502, "node_unreachable", detail) from None
