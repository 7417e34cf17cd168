"""The title, text and commit message of a delivered change."""

import re
from collections.abc import Sequence

from broker.events import WorkChecked
from broker.executor import Json
from broker.forges import markdown
from broker.identity import people
from broker.schemas.checks import Check
from broker.tasks.state import Task
from broker.util.money import to_usd

TITLE_CHARS = 72
# In a title or a commit, `fixes #1` would close an issue and `@name` would call someone.
_REFERENCE = re.compile(r"(?<=[@#!])(?=\w)")


def title(task: Task, request: Json) -> str:
    text = request.get("origin", {}).get("title") or request.get("input") or task.kind
    line = _REFERENCE.sub(" ", next((line.strip() for line in text.splitlines() if line.strip()), task.kind))
    return line if len(line) <= TITLE_CHARS else line[: TITLE_CHARS - 1] + "…"


def author(task: Task) -> tuple[str, str]:
    """A name and an address, from whoever asked."""
    name = (task.spec.on_behalf_of or task.principal).removeprefix(people.PREFIX)
    return name, name if "@" in name else ""


def commit_message(task: Task, request: Json) -> str:
    return f"{title(task, request)}\n\nBroker-Task: {task.id}"


def checks_on(commit: str, checks: Sequence[Check], work: WorkChecked) -> str:
    """It names the commit, since the branch may get others."""
    commands = [check.command for check in sorted(checks, key=lambda check: check.rubric is not None)]
    # The config may have changed since they were run.
    commands = commands if len(commands) == len(work.checks) else [None] * len(work.checks)
    return markdown.checks(
        (result | {"about": each} for each, result in zip(commands, work.checks, strict=True)), commit
    )


def not_checked(commit: str, work: WorkChecked) -> str:
    why = "It went on top of a commit that was pushed while the task worked." if work.checks else "Its task had none."
    return f"**No check was run on {commit}.** {why}"


def text(task: Task, request: Json, work: WorkChecked, checks: str, cost: int, public_url: str | None) -> str:
    origin = request.get("origin", {})
    by = f"@{origin['by']}" if "by" in origin and "repo" in origin else markdown.code(author(task)[0])
    model = f" with {markdown.code(task.state.model)}" if task.state.model else ""
    parts = [
        markdown.block(work.output),
        checks,
        f"Asked for by {by}. Made by {markdown.code(task.executor)}{model} for ${to_usd(cost)}, "
        f"in {markdown.task_link(public_url, task.id)}.",
    ]
    if origin.get("closes"):
        parts.append(f"Closes #{origin['number']}")
    return "\n\n".join([f"{markdown.MARK} -->", *parts])
