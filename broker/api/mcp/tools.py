"""The tools that `/mcp` offers one caller."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from pydantic import Field

from broker.api.context import RequestContext
from broker.api.mcp import content
from broker.api.wording import checked
from broker.errors import BrokerError, suggest
from broker.executor import Json, ToolResult
from broker.policy import Actor
from broker.schemas import Incoming, ShortText
from broker.schemas.playbooks import PlaybookView
from broker.schemas.tasks import MAX_WAIT_S, Message, TaskRequest
from broker.scope import CallScope
from broker.sessions.headers import session_of
from broker.telemetry import traces
from broker.tools.tool import ToolContext, schema_of
from broker.util.ids import new_id

PLAYBOOK = "playbook_"


class Waiting(Incoming):
    wait_s: float | None = Field(default=None, ge=0, le=MAX_WAIT_S)
    """Return after this many seconds while the task carries on. Default: once it has ended or needs a person."""


class RunTask(Waiting, TaskRequest):
    """Run a task on one of the company's agents, and return its answer. `input` alone is enough."""

    idempotency_key: ShortText | None = None
    """A call that repeats one returns the same task."""


class CancelTask(Incoming):
    """Cancel a task."""

    task_id: ShortText


class GetTask(CancelTask):
    """Get a task's status, answer and cost."""

    wait_s: float = Field(default=0, ge=0, le=MAX_WAIT_S)
    """Seconds to wait for it to end or to need a person."""


class AnswerTask(Waiting, Message, CancelTask):
    """Answer a task's question, or steer a task that has not ended."""


TASK_TOOLS: dict[str, type[Incoming]] = {
    "run_task": RunTask,
    "get_task": GetTask,
    "answer_task": AnswerTask,
    "cancel_task": CancelTask,
}


@dataclass(slots=True)
class Toolset:
    context: RequestContext
    trace: Mapping[str, str]

    async def listing(self) -> list[Json]:
        services, caller = self.context.services, self.context.caller
        # A caller in several teams who names none is shown what any of them may use.
        actor = Actor(caller.principal, caller.groups)
        scope = self._scope() if self.context.team else CallScope(services.runtime_ref, actor)
        direct = [
            content.listed(spec) | {"annotations": {"readOnlyHint": spec.effect == "reads"}}
            for spec in await services.gate.catalogue.offered(scope)
            if not self.is_about_tasks(spec.name)
        ]
        return [*_task_tools(), *map(_playbook_tool, services.outcomes.playbooks(caller)), *direct]

    def is_about_tasks(self, name: str) -> bool:
        return name in TASK_TOOLS or name.startswith(PLAYBOOK)

    async def use(self, name: str, args: Json) -> ToolResult:
        """A connector's tool or a Python tool, with no task around it."""
        services, scope = self.context.services, self._scope()
        scope.trace = traces.from_headers(self.trace)
        scope.session = session_of(self.context.request.scope["headers"])
        context = ToolContext.without_task(services.store, scope)
        async with context.resources:
            return await services.gate.call(context, new_id("call"), name, args)

    async def act(self, name: str, args: Json) -> tuple[str, float, bool]:
        """Returns the task's id, how long to wait for it, and whether this call alone knows of it."""
        services, caller = self.context.services, self.context.caller
        asked = checked(TASK_TOOLS[name], args) if name in TASK_TOOLS else self._as_run(name, args)
        wait_s = getattr(asked, "wait_s", 0)
        wait_s = float("inf") if wait_s is None else wait_s
        if isinstance(asked, RunTask):
            given = asked.given_fields()
            request, key = checked(TaskRequest, {"team": self.context.team} | given), asked.idempotency_key
            task_id = await services.admission.submit(
                caller, request, idempotency_key=key, trace_headers=self.trace, upload=self.context.upload
            )
            return task_id, wait_s, key is None
        assert isinstance(asked, CancelTask)
        if isinstance(asked, AnswerTask):
            await services.tasks.tell(caller, asked.task_id, asked.text)
        elif not isinstance(asked, GetTask):
            await services.tasks.cancel(caller, asked.task_id)
        return asked.task_id, wait_s, False

    def _scope(self) -> CallScope:
        return self.context.services.authority.scope_of(self.context.caller, self.context.team)

    def _as_run(self, name: str, args: Json) -> RunTask:
        services, kind = self.context.services, name.removeprefix(PLAYBOOK)
        if (playbook := services.runtime.playbooks.get(kind)) is None:
            known = [PLAYBOOK + offered.kind for offered in services.outcomes.playbooks(self.context.caller)]
            raise BrokerError(404, "unknown_tool", f"There is no tool {name[:200]!r}. {suggest(name, known)}")
        options = {option: args[option] for option in _options(playbook) if option in args}
        fields = {field: value for field, value in args.items() if field not in options}
        return checked(RunTask, {"kind": kind, "fields": fields, **options})


@cache
def _task_tools() -> list[Json]:
    return [
        {
            "name": name,
            "description": shape.__doc__,
            "inputSchema": schema_of(shape),
            "annotations": {"readOnlyHint": shape is GetTask},
        }
        for name, shape in TASK_TOOLS.items()
    ]


def _options(playbook: PlaybookView) -> Json:
    """What a playbook's tool takes beside its fields. A field of the same name wins."""
    of_run_task = _task_tools()[0]["inputSchema"]["properties"]
    return {name: of_run_task[name] for name in ("input", "files", "wait_s") if name not in playbook.fields}


def _playbook_tool(playbook: PlaybookView) -> Json:
    schema = playbook.fields_schema | {"properties": playbook.fields_schema["properties"] | _options(playbook)}
    description = playbook.description or f"Run a task of kind {playbook.kind}."
    return {"name": PLAYBOOK + playbook.kind, "description": description, "inputSchema": schema}
