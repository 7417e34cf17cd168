"""What an executor is told: the task's input, and its instructions in layers from the general to the particular."""

from collections.abc import Iterator, Sequence

from broker.executor import Json, TaskInfo
from broker.schemas.checks import Check
from broker.tasks.state import Task
from broker.tools import skills
from broker.tools.tool import ToolContext
from broker.util.jsontext import dumps
from broker.workspaces.guidance import Guidance, may_have_guidance


def task_input(request: Json) -> str:
    """Field values stand apart as JSON, and are never written into instructions."""
    fields = f"Fields, as JSON:\n{dumps(request['fields'])}" if request.get("fields") else ""
    return "\n\n".join(filter(None, (request.get("input"), fields))) or "Follow your instructions."


def outline(task: Task, request: Json, resumed: bool) -> TaskInfo:
    """All but the instructions, which need the workspace."""
    return TaskInfo(
        id=task.id,
        input=task_input(request),
        kind=task.kind,
        instructions="",
        labels=task.spec.labels,
        attempt=task.state.attempt,
        resumed=resumed,
        executor=task.executor,
        mode=task.spec.mode,
        stream=request.get("stream", False),
    )


def instructions(context: ToolContext, request: Json, checks: Sequence[Check]) -> str:
    return "\n\n".join(filter(None, _layers(context, request, checks)))


def _layers(context: ToolContext, request: Json, checks: Sequence[Check]) -> Iterator[str]:
    scope = context.scope
    written, workspace = scope.runtime.config.instructions, context.workspace
    guidance = Guidance(workspace, context.may_read) if may_have_guidance(workspace) else None
    yield written.system
    yield written.teams.get(scope.actor.team, "")
    yield skills.listing(scope, guidance)
    yield request.get("playbook", {}).get("instructions", "")
    for check in checks:
        if check.json_schema is not None:
            yield f"Your final answer must be JSON and nothing else, and fit this schema: {dumps(check.json_schema)}"
    if guidance:
        yield from guidance.instructions()
