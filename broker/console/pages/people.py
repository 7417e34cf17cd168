"""People, their sign-ins, and the page where a device's code is confirmed."""

from starlette.responses import Response

from broker.console.context import PageContext, address, page, redirect
from broker.console.pages.connections import link_proof
from broker.errors import BrokerError
from broker.schemas.links import LinkQuery, LinkRequest, LinkView
from broker.schemas.people import ConnectionQuery, PeopleQuery, SignInQuery


@page("GET /admin/people")
async def people(context: PageContext) -> Response:
    query = PeopleQuery.model_validate(context.filled("search", "cursor"))
    return await context.render("people", people=await context.services.people.page(context.caller, query))


@page("GET /account")
async def account(context: PageContext) -> Response:
    return await _account(context)


@page("POST /links/{service}")
async def begin_link(context: PageContext) -> Response:
    begun = None
    with context.keeping_mistakes():
        asked = LinkRequest.model_validate(context.filled("name", "team"))
        begun = await context.services.links.begin(context.caller, context["service"], asked)
    return await _account(context, begun)


@page("POST /links/{service}/end")
async def end_link(context: PageContext) -> Response:
    await context.services.links.end(context.caller, context["service"], LinkQuery())
    return redirect("/account", done="disconnected")


async def _account(context: PageContext, begun: LinkView | None = None) -> Response:
    services, caller = context.services, context.caller
    sign_ins = await services.people.sign_ins(caller, SignInQuery(limit=1000))
    connections = await services.connections.list(caller, ConnectionQuery())
    shown: dict[str, object] = {
        "sign_ins": sign_ins.items,
        "connections": connections.items,
        "proof": link_proof(context),
    }
    shown |= {"links": (await services.links.list(caller, LinkQuery())).items, "begun": begun}
    return await context.render("account", me=services.authority.describe(caller), **shown)


@page("POST /sign-ins/{id}/end", counted=False)
async def end_sign_in(context: PageContext) -> Response:
    await context.services.people.end_sign_in(context.caller, context["id"])
    if context.field("from") == "people":
        return redirect("/admin/people", done="ended", **context.filled("search", "cursor"))
    return redirect("/account", done="ended")


@page("GET /device")
async def device(context: PageContext) -> Response:
    devices, code = context.services.devices, context.query.get("user_code")
    try:
        asked = await devices.pending(context.caller, code) if code else None
    except BrokerError as error:
        return await context.render("device", error.status, asked=None, problem=error.detail)
    if asked and await devices.needs_provider(context.caller):
        # A form may not lead to another site, so one that has come from the form goes on by a link.
        onward = address("/sign-in/provider", next=address("/device", user_code=asked["user_code"]))
        return await context.render("device", asked=asked, onward=onward)
    return await context.render("device", asked=asked, teams=context.services.authority.describe(context.caller).teams)


@page("POST /device")
async def decide(context: PageContext) -> Response:
    approve, team = context.field("decision") == "approve", context.field("team")
    await context.services.devices.decide(context.caller, context.field("user_code"), approve=approve, team=team)
    return redirect("/account", done="device-approved" if approve else "device-denied")
