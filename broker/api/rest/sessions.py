"""`/v1/sessions`."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.sessions import JudgedCall, JudgedCallQuery, SessionQuery, SessionView


@endpoint("GET /v1/sessions", Page[SessionView], query=SessionQuery)
async def list_sessions(context: RequestContext) -> Page[SessionView]:
    """List the sessions of agents that the broker did not start, newest first."""
    return await context.services.sessions.page(context.caller, context.query)


@endpoint("GET /v1/sessions/{id}", SessionView)
async def get_session(context: RequestContext) -> SessionView:
    """Read a session, with what it has cost."""
    return await context.services.sessions.get(context.caller, context["id"])


@endpoint("GET /v1/sessions/{id}/calls", Page[JudgedCall], query=JudgedCallQuery)
async def list_judged_calls(context: RequestContext) -> Page[JudgedCall]:
    """List the tool calls of a session that a rule could match, newest first."""
    return await context.services.sessions.calls(context.caller, context["id"], context.query)
