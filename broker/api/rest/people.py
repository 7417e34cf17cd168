"""`/v1/people`, `/v1/sign-ins` and `/v1/connections`."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.people import ConnectionQuery, ConnectionView, PeopleQuery, PersonView, SignInQuery, SignInView


@endpoint("GET /v1/people", Page[PersonView], query=PeopleQuery)
async def list_people(context: RequestContext) -> Page[PersonView]:
    """List people and apps, with their teams and sign-ins."""
    return await context.services.people.page(context.caller, context.query)


@endpoint("GET /v1/sign-ins", Page[SignInView], query=SignInQuery)
async def list_sign_ins(context: RequestContext) -> Page[SignInView]:
    """List the browsers and devices where someone is signed in."""
    return await context.services.people.sign_ins(context.caller, context.query)


@endpoint("POST /v1/sign-ins/{id}/end", SignInView)
async def end_sign_in(context: RequestContext) -> SignInView:
    """End a sign-in at once."""
    return await context.services.people.end_sign_in(context.caller, context["id"])


@endpoint("GET /v1/connections", Page[ConnectionView], query=ConnectionQuery)
async def list_connections(context: RequestContext) -> Page[ConnectionView]:
    """List the connectors that take a person's own account, and which are connected."""
    return await context.services.connections.list(context.caller, context.query)


@endpoint("DELETE /v1/connections/{name}", ConnectionView, query=ConnectionQuery)
async def end_connection(context: RequestContext) -> ConnectionView:
    """Disconnect an account, and revoke its tokens."""
    return await context.services.connections.end(context.caller, context["name"], context.query)
