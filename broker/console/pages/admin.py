"""Executors, nodes, schedules, memory and undelivered messages."""

from starlette.responses import Response

from broker.console.context import PageContext, page, redirect
from broker.schemas import PageQuery
from broker.services.nodes import listing


@page("GET /admin/executors")
async def executors(context: PageContext) -> Response:
    return await context.render("executors", executors=await context.services.outcomes.executor_health(context.caller))


@page("GET /admin/nodes")
async def nodes(context: PageContext) -> Response:
    return await context.render("nodes", nodes=await listing(context.services, context.caller))


@page("GET /admin/schedules")
async def schedules(context: PageContext) -> Response:
    return await context.render("schedules", schedules=await context.services.outcomes.schedules(context.caller))


@page("GET /admin/memory")
async def memory(context: PageContext) -> Response:
    query = PageQuery.model_validate(context.filled("cursor"))
    return await context.render("memory", memories=await context.services.notes.memories(context.caller, query))


@page("POST /admin/memory/{id}/forget")
async def forget(context: PageContext) -> Response:
    await context.services.notes.forget(context.caller, context["id"])
    return redirect("/admin/memory", done="forgotten")


@page("GET /admin/notifications")
async def notifications(context: PageContext) -> Response:
    query = PageQuery.model_validate(context.filled("cursor"))
    messages = await context.services.notifications.undelivered(context.caller, query)
    return await context.render("notifications", messages=messages)
