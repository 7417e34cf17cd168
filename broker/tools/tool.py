"""What a tool is."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from broker.errors import describe
from broker.executor import Effect, Json, Process, ToolResult, ToolSpec
from broker.sandbox.workspace import Workspace
from broker.scope import Scope

MAX_RESULT_CHARS = 30_000


class ToolError(Exception):
    """Goes back to the model as the call's result: what happened, and what to do next."""


@dataclass(slots=True)
class Bench:
    """Where a tool works, and for whom."""

    scope: Scope
    workspace: Workspace
    confine: Callable[[Sequence[str]], AbstractAsyncContextManager[Process]]
    """Starts a process in the workspace, with no task token."""


@dataclass(frozen=True, slots=True)
class Tool:
    spec: ToolSpec
    prepare: Callable[[Bench, Json], Json]
    """Checks the arguments and puts them in the form that policy sees and that will run. Raises `ToolError`."""
    run: Callable[[Bench, Json], Awaitable[ToolResult]]
    idempotent: bool = False
    """It may run again after a crash interrupted it."""
    stays_in_workspace: bool = False
    also_judged_as: Callable[[Json], Sequence[tuple[str, Json]]] = lambda args: ()


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


A = TypeVar("A", bound=Arguments)


def workspace_tool(
    arguments: type[A], effect: Effect, **traits: Any
) -> Callable[[Callable[[Bench, A], Awaitable[ToolResult]]], Tool]:
    """Makes a tool of a function, whose name and docstring the model sees."""

    def prepare(bench: Bench, args: Json) -> Json:
        try:
            checked = arguments.model_validate(args).model_dump()
        except ValidationError as error:
            raise ToolError(f"The arguments are wrong: {describe(error)}. Correct them and call again.") from None
        return checked | {"path": bench.workspace.resolve(checked["path"])} if "path" in checked else checked

    def make(function: Callable[[Bench, A], Awaitable[ToolResult]]) -> Tool:
        schema = arguments.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        spec = ToolSpec(function.__name__, function.__doc__ or "", schema, effect)
        return Tool(
            spec, prepare, lambda bench, args: function(bench, arguments(**args)), stays_in_workspace=True, **traits
        )

    return make


def excerpt(text: str) -> str:
    """The start and end of a long text."""
    if len(text) <= MAX_RESULT_CHARS:
        return text
    half = MAX_RESULT_CHARS // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half} characters left out …]\n{text[-half:]}"
