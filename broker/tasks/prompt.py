"""What an executor is told: the task's input, and its instructions in layers from the general to the particular."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from broker.executor import Json, TaskInfo
from broker.schemas.checks import Check
from broker.tasks.state import Task
from broker.tools.tool import ToolContext
from broker.util.jsontext import dumps
from broker.workspaces.tree import PathError, relative_path

AGENTS_FILE = "AGENTS.md"
MAX_AGENTS_BYTES = 32_768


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
    written, skills = scope.runtime.config.instructions, scope.runtime.skills
    yield written.system
    yield written.teams.get(scope.actor.team, "")
    if skills and scope.runtime.policy.could_allow(scope.actor, "call", "tool/load_skill"):
        listing = "\n".join(f"- {name}: {skill.description}" for name, skill in skills.items())
        yield f"When one of these skills fits the work, load it with load_skill first:\n{listing}"
    yield request.get("playbook", {}).get("instructions", "")
    for check in checks:
        if check.json_schema is not None:
            yield f"Your final answer must be JSON and nothing else, and fit this schema: {dumps(check.json_schema)}"
    with suppress(PathError):
        yield _agents_file(context)


def _agents_file(context: ToolContext) -> str:
    """Raises `PathError` if there is none."""
    workspace, path = context.workspace, AGENTS_FILE
    if workspace.is_unwritten:
        if not workspace.has_given(path):
            return ""
    elif (workspace.root / path).is_symlink():
        # A repository that serves several agents often links it to another's file, such as CLAUDE.md.
        path = relative_path(workspace.read_link(path))
    with workspace.open(path) as file:
        if not (context.may_read(AGENTS_FILE) and (path == AGENTS_FILE or context.may_read(path))):
            return ""
        text = re.sub(r"\r\n?", "\n", file.read(MAX_AGENTS_BYTES).decode("utf-8-sig", "replace"))
        rest = f"\n[It goes on. Read the rest in {path}.]" if file.read(1) else ""
    return f"{AGENTS_FILE} follows. One nearer to a file overrides it, as does the task.\n{text}{rest}"
