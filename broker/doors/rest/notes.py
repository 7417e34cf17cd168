"""Todos and memories."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page, PageQuery
from broker.shapes.memory import MemoryView
from broker.shapes.todos import Todos


@endpoint("GET /v1/tasks/{id}/todos", Todos)
async def get_todos(call: Call) -> Todos:
    """Read a task's todo list."""
    return await call.services.notes.todos(call.caller, call["id"])


@endpoint("PUT /v1/tasks/{id}/todos", Todos, body=Todos)
async def edit_todos(call: Call) -> Todos:
    """Replace the todo list of a task that has not ended. The agent is told."""
    return await call.services.notes.edit_todos(call.caller, call["id"], call.body)


@endpoint("GET /v1/memories", Page[MemoryView], query=PageQuery)
async def list_memories(call: Call) -> Page[MemoryView]:
    """List what agents have remembered for you and your teams, newest first."""
    return await call.services.notes.memories(call.caller, call.query)


@endpoint("DELETE /v1/memories/{id}", MemoryView)
async def delete_memory(call: Call) -> MemoryView:
    """Delete a memory."""
    return await call.services.notes.forget(call.caller, call["id"])
