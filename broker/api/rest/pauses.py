"""`/v1/pauses`."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.pauses import PauseRequest, PauseView, UnpauseRequest


@endpoint("GET /v1/pauses", Page[PauseView])
async def list_pauses(context: RequestContext) -> Page[PauseView]:
    """List who is paused."""
    return await context.services.pauses.in_force(context.caller)


@endpoint("POST /v1/pauses", Page[PauseView], body=PauseRequest)
async def pause(context: RequestContext) -> Page[PauseView]:
    """Stop the model and tool calls of a principal, a role or everyone. Tasks wait."""
    return await context.services.pauses.pause(context.caller, context.body)


@endpoint("POST /v1/pauses/end", Page[PauseView], body=UnpauseRequest)
async def unpause(context: RequestContext) -> Page[PauseView]:
    """End one pause. The tasks that waited for it go on."""
    return await context.services.pauses.unpause(context.caller, context.body)
