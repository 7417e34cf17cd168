"""What a tool is."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from broker.errors import MustWait, describe
from broker.events import TaskMessage
from broker.executor import Child, Effect, Json, Process, ToolResult, ToolSpec
from broker.journal.writer import TaskWriter
from broker.plugins import CallContext, ToolError
from broker.scope import CallScope
from broker.store import Store
from broker.tasks.state import Task, Touched
from broker.workspaces.workspace import Workspace

__all__ = ["MAX_RESULT_CHARS", "Arguments", "Tool", "ToolContext", "ToolError", "broker_tool", "checked", "schema_of"]

MAX_RESULT_CHARS = 30_000


class TaskLink(Protocol):
    """What tools use of the run that calls them."""

    @property
    def reads_inbox_between_calls(self) -> bool: ...

    async def answer_to_question(self) -> Sequence[TaskMessage]: ...

    async def spawn(self, key: str, request: Json) -> str: ...

    async def children(self, ids: Sequence[str]) -> Sequence[Child]: ...

    def waiting(self) -> AbstractAsyncContextManager[None]:
        """Stops the task's clock."""

    def holding(self) -> AbstractContextManager[None]:
        """Stops the task's clock, and keeps the agent's next tool call or its answer waiting."""


@dataclass(slots=True)
class ToolContext:
    """Where tools work, and for whom. Whoever makes one closes its `resources`."""

    store: Store
    scope: CallScope
    workspace: Workspace
    confine: Callable[..., AbstractAsyncContextManager[Process]]
    """Starts a process in the workspace, with no task token. It takes an argv, and the options of `confine_task`."""
    link: TaskLink | None = None
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)
    sessions: dict[str, Any] = field(default_factory=dict)
    """What a tool keeps from one call to the next, such as a browser."""
    stays_for_s: float = 0
    """How long the run stays up for an approval, because a wait would end something that a tool keeps."""
    stayed_for_call: str | None = None

    @classmethod
    def without_task(cls, store: Store, scope: CallScope) -> "ToolContext":
        """For a caller that uses a connector or a Python tool directly."""

        def refuse(argv: Sequence[str]) -> AbstractAsyncContextManager[Process]:
            raise ToolError("This tool works only inside a task.")

        return cls(store, scope, Workspace(scope.runtime.config.data_dir, "none"), refuse)

    @property
    def task(self) -> Task:
        assert self.scope.task
        return self.scope.task

    @property
    def writer(self) -> TaskWriter:
        assert self.scope.writer
        return self.scope.writer

    @property
    def for_plugins(self) -> CallContext:
        scope = self.scope
        return CallContext(scope.actor.principal, scope.actor.team or None, scope.task_id or None, scope.labels)

    def may_read(self, path: str) -> bool:
        """For whatever shows a file to the model without being `read_file`."""
        facts = {"tool": {"name": "read_file", "effect": "reads"}, "args": {"path": path, "line": 1}}
        return self.scope.decide("call", "tool/read_file", **facts).allowed

    def touch_data(self, classes: Sequence[str]) -> None:
        if classes and self.scope.writer:
            self.writer.note(Touched(data=classes))


@dataclass(frozen=True, slots=True)
class Tool:
    """Something that the gate can run."""

    spec: ToolSpec
    prepare: Callable[[ToolContext, Json], Json]
    """Checks the arguments and puts them in the form that policy sees and that will run. Raises `ToolError`."""
    run: Callable[[ToolContext, Json], Awaitable[ToolResult]]
    idempotent: bool = False
    """It may run again after a crash interrupted it."""
    stays_in_workspace: bool = False
    needs_task: bool = False
    timeout_s: float | None = None
    data: Sequence[str] = ()
    also_judged_as: Callable[[Json], Sequence[tuple[str, Json]]] = lambda args: ()
    waits_for: MustWait | None = None
    """Set on a stand-in for a tool that cannot be had yet."""


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


A = TypeVar("A", bound=BaseModel)
_UNSAID = ("$defs", "additionalProperties", "minLength", "maxLength", "minItems", "maxItems", "minimum")


def checked(arguments: type[A], args: Json) -> A:
    try:
        return arguments.model_validate(args)
    except ValidationError as error:
        raise ToolError(f"The arguments are wrong: {describe(error)}. Correct them and call again.") from None


def schema_of(arguments: type[BaseModel]) -> Json:
    """Without the titles that pydantic adds, which would cost tokens in every request."""
    schema = arguments.model_json_schema()
    for model in (schema, *schema.get("$defs", {}).values()):
        properties: Mapping[str, Json] = model.get("properties", {})
        for part in (model, *properties.values()):
            part.pop("title", None)
    return schema


def _brief(schema: Json, definitions: Json) -> Json:
    """Every model call pays for each keyword. A call over a bound is told so, and an empty default says nothing."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    brief = {name: value for name, value in schema.items() if name not in _UNSAID and (value or name != "default")}
    if "items" in brief:
        brief["items"] = _brief(brief["items"], definitions)
    if "properties" in brief:
        brief["properties"] = {name: _brief(inner, definitions) for name, inner in brief["properties"].items()}
    return brief


def broker_tool(
    arguments: type[A], category: str, effect: Effect, **traits: Any
) -> Callable[[Callable[[ToolContext, A], Awaitable[ToolResult]]], Tool]:
    """Makes one of the broker's own tools of a function, whose name and docstring the model sees."""

    def prepare(context: ToolContext, args: Json) -> Json:
        clean = checked(arguments, args).model_dump(mode="json")
        return clean | {"path": context.workspace.resolve(clean["path"])} if "path" in clean else clean

    def make(function: Callable[[ToolContext, A], Awaitable[ToolResult]]) -> Tool:
        schema = schema_of(arguments)
        parameters = _brief(schema, schema.get("$defs", {}))
        spec = ToolSpec(function.__name__, function.__doc__ or "", parameters, effect, category)
        usual: Json = {"stays_in_workspace": category == "workspace", "needs_task": True}
        return Tool(spec, prepare, lambda context, args: function(context, arguments(**args)), **usual | traits)

    return make
