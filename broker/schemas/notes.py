"""What agents write down: todos and memories."""

from typing import Literal

from pydantic import Field

from broker.schemas import Incoming, Outgoing

MAX_TODOS = 100


class Todo(Incoming):
    text: str = Field(min_length=1, max_length=500)
    status: Literal["open", "doing", "done"] = "open"


class Todos(Incoming):
    todos: list[Todo] = Field(max_length=MAX_TODOS)
    version: int | None = Field(default=None, ge=0, le=2**62)
    """Send back the one that you read, and what the agent has changed since is kept."""


class MemoryView(Outgoing):
    id: str
    team: str | None
    """Null for a memory that is its principal's alone."""
    principal: str
    text: str
    reason: str
    data: list[str]
    """The data classes of the task that wrote it. A task that recalls it takes them on."""
    task_id: str
    created_at: str
