"""The one comment that shows a task's progress and result. Anyone may read it, so it names no rule and no budget."""

import re

from broker import forges
from broker.errors import BrokerError
from broker.forges import markdown
from broker.forges.base import Forge
from broker.forges.events import Issue
from broker.identity import Caller, leases
from broker.journal import tasks
from broker.schemas.tasks import TaskView
from broker.services import Services

REFUSALS = {402: "a budget is used up", 403: "it is not allowed", 429: "a limit has been reached"}
_SHOWN_TASK = re.compile(rf"{markdown.MARK} (task_\w+) -->")


async def show_task(services: Services, name: str, task_id: str) -> None:
    """It shows the task as it is now, so the order of the calls does not matter."""
    store, config = services.store, services.runtime.config
    origin, row = (await store.report(tasks.submitted, task_id))["origin"], await store.read(tasks.find, task_id)
    assert row
    forge = forges.named(config, name)
    async with leases.held(store, f"comment/{task_id}"):
        task = await services.tasks.get(Caller(row["principal"]), task_id)
        text = _describe(task, config.public_url, forge.config.mention)
        await forge.put_comment(origin["repo"], origin["number"], task_id, text)


async def asking_task(services: Services, forge: Forge, issue: Issue, caller: Caller) -> str | None:
    """This person's task, if its comment here has a question open. Anyone can write such a comment."""
    for comment in reversed(await forge.comments(issue.repo, issue.number)):
        shown = _SHOWN_TASK.match(comment.text)
        row = await services.store.read(tasks.find, shown[1]) if shown else None
        if row and (row["principal"], row["waiting_for"]) == (caller.principal, "input"):
            origin = (await services.store.report(tasks.submitted, row["id"])).get("origin", {})
            if (origin.get("repo"), origin.get("number")) == (issue.repo, issue.number):
                return str(row["id"])
    return None


def refusal(error: BrokerError) -> str:
    why = REFUSALS.get(error.status, "the request cannot be run")
    return f"Nothing was started, since {why} ({markdown.code(error.code)}). An admin can see more in the console."


def _describe(task: TaskView, public_url: str | None, mention: str) -> str:
    link = markdown.task_link(public_url, task.id)
    if task.waiting_for == "input" and (question := (task.waiting or {}).get("question")):
        how = f"Whoever asked can answer here, with {markdown.code(mention)}."
        return "\n\n".join([f"Waiting for input: {link}", markdown.block(str(question)), how])
    if task.waiting_for == "screen":
        return f"Waiting for a person to take control of its screen: {link}"
    if task.ended_at is None:
        return f"Waiting for {task.waiting_for}: {link}" if task.waiting_for else f"Working on it: {link}"
    footer = f"{(task.outcome or task.status).title()} on {markdown.code(task.executor)}, ${task.cost_usd}: {link}"
    if task.status != "succeeded":
        checks = [markdown.checks(check.model_dump() for check in task.checks)] if task.checks else []
        return "\n\n".join(
            [f"It ended as {markdown.code(str(task.stop_reason))}, and nothing was delivered.", *checks, footer]
        )
    result = "Done, with no pull request."
    if task.pull_request:
        result = f"Done: {task.pull_request.url}" if task.changed_files else "Done, with no new commit."
    return "\n\n".join([result, markdown.block(task.output or ""), footer])
