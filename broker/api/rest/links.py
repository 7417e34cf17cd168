"""`/v1/links`."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.links import LinkQuery, LinkRequest, LinkView


@endpoint("GET /v1/links", Page[LinkView], query=LinkQuery)
async def list_links(context: RequestContext) -> Page[LinkView]:
    """List the services at which you can link an account, with those that you have linked."""
    return await context.services.links.list(context.caller, context.query)


@endpoint("PUT /v1/links/{service}", LinkView, body=LinkRequest)
async def begin_link(context: RequestContext) -> LinkView:
    """Name your account at a service. It is linked once you have posted the `proof` from it."""
    return await context.services.links.begin(context.caller, context["service"], context.body)


@endpoint("DELETE /v1/links/{service}", LinkView, query=LinkQuery)
async def end_link(context: RequestContext) -> LinkView:
    """Unlink an account."""
    return await context.services.links.end(context.caller, context["service"], context.query)
