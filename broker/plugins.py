"""All that a Python tool or hook sees. They are the operator's trusted code, and run inside the broker.

A package offers them as entry points: a `PythonTool` in the group `broker.tools`, a `Hook` in `broker.hooks`.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from broker.executor import Effect, Json, ToolResult


class ToolError(Exception):
    """Goes back to the model as the call's result: what happened, whether to retry, and what to do next."""


@dataclass(frozen=True, slots=True)
class CallContext:
    """Whom a call is for. It comes from the broker's records, never from the model."""

    principal: str
    team: str | None
    task_id: str | None
    labels: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class PythonTool:
    """The entry point's name is the tool's."""

    description: str
    arguments: type[BaseModel]
    run: Callable[[CallContext, Any], Awaitable[ToolResult]]
    effect: Effect = "changes"
    category: str = "python"
    idempotent: bool = False
    polling: bool = False
    timeout_s: float = 120
    data: Sequence[str] = ()
    """The data classes that a task has touched once it has used this tool."""


class Hook:
    """Sees every call that policy lets through. A hook that raises stops the call, or withholds its result."""

    async def before(self, context: CallContext, tool: str, args: Json) -> str | None:
        """Returns a reason to refuse the call. It runs for an agent's native tools too."""
        return None

    async def after(self, context: CallContext, tool: str, args: Json, result: ToolResult) -> ToolResult:
        """Returns the result to record and to show. It runs only for tools that the broker runs."""
        return result
