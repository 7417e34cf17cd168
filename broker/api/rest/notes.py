"""Todos and memories."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page, PageQuery
from broker.schemas.notes import MemoryView, Todos


@endpoint("GET /v1/tasks/{id}/todos", Todos)
async def get_todos(context: RequestContext) -> Todos:
    """Read a task's todo list."""
    return await context.services.notes.todos(context.caller, context["id"])


@endpoint("PUT /v1/tasks/{id}/todos", Todos, body=Todos)
async def edit_todos(context: RequestContext) -> Todos:
    """Replace the todo list of a task that has not ended. The agent is told."""
    return await context.services.notes.edit_todos(context.caller, context["id"], context.body)


@endpoint("GET /v1/memories", Page[MemoryView], query=PageQuery)
async def list_memories(context: RequestContext) -> Page[MemoryView]:
    """List what agents have remembered for you and your teams, newest first."""
    return await context.services.notes.memories(context.caller, context.query)


@endpoint("DELETE /v1/memories/{id}", MemoryView)
async def delete_memory(context: RequestContext) -> MemoryView:
    """Delete a memory."""
    return await context.services.notes.forget(context.caller, context["id"])
