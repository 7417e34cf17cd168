"""Sessions, and the judged calls of each."""

from starlette.responses import Response

from broker.console.context import PageContext, page
from broker.schemas.sessions import JudgedCallQuery, SessionQuery

FILTERS = ("principal", "team", "client", "repo", "name")
PAGE = {"limit": 50}


@page("GET /sessions")
async def listing(context: PageContext) -> Response:
    query = SessionQuery.model_validate(context.filled(*FILTERS, "cursor") | PAGE)
    found = await context.services.sessions.page(context.caller, query)
    return await context.render("sessions", sessions=found, names=FILTERS, filters=context.filled(*FILTERS))


@page("GET /sessions/{id}")
async def show(context: PageContext) -> Response:
    sessions, caller = context.services.sessions, context.caller
    session, query = await sessions.get(caller, context["id"]), context.filled("effect", "cursor") | PAGE
    calls = None
    if sessions.may_see_calls(caller, session):
        calls = await sessions.calls(caller, session.id, JudgedCallQuery.model_validate(query))
    return await context.render("session", session=session, calls=calls)
