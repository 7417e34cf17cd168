"""The one comment that shows a task's progress and result. Anyone may read it, so it names no rule and no budget."""

from broker import forges
from broker.errors import BrokerError
from broker.forges import markdown
from broker.forges.base import Forge
from broker.identity import Caller, leases
from broker.journal import tasks
from broker.schemas.tasks import TaskView
from broker.services import Services

REFUSALS = {402: "a budget is used up", 403: "it is not allowed", 429: "a limit has been reached"}


async def show_task(services: Services, name: str, task_id: str) -> None:
    """It shows the task as it is now, so the order of the calls does not matter."""
    store, config = services.store, services.runtime.config
    origin, row = (await store.report(tasks.submitted, task_id))["origin"], await store.read(tasks.find, task_id)
    assert row
    async with leases.held(store, f"comment/{task_id}"):
        text = _describe(await services.tasks.get(Caller(row["principal"]), task_id), config.public_url)
        await put(forges.named(config, name), origin["repo"], origin["number"], task_id, text)


async def put(forge: Forge, repo: str, number: int, about: str, text: str) -> None:
    """Writes the comment about this thing, or changes it."""
    mark = f"{markdown.MARK} {about} -->"
    earlier = next((each for each in await forge.comments(repo, number) if each.text.startswith(mark)), None)
    if earlier is None:
        await forge.comment(repo, number, f"{mark}\n{text}")
    elif earlier.text != f"{mark}\n{text}":
        await forge.edit_comment(repo, earlier.id, f"{mark}\n{text}")


def refusal(error: BrokerError) -> str:
    why = REFUSALS.get(error.status, "the request cannot be run")
    return f"Nothing was started, since {why} ({markdown.code(error.code)}). An admin can see more in the console."


def _describe(task: TaskView, public_url: str | None) -> str:
    link = markdown.task_link(public_url, task.id)
    if task.ended_at is None:
        return f"Waiting for {task.waiting_for}: {link}" if task.waiting_for else f"Working on it: {link}"
    footer = f"{markdown.code(task.executor)}, ${task.cost_usd}: {link}"
    if task.status != "succeeded":
        checks = [markdown.checks(check.model_dump() for check in task.checks)] if task.checks else []
        return "\n\n".join(
            [f"It ended as {markdown.code(str(task.stop_reason))}, and nothing was pushed.", *checks, footer]
        )
    result = (
        f"Done: {task.pull_request.url}" if task.pull_request and task.changed_files else "Done, with no pull request."
    )
    if task.pull_request and not task.changed_files:
        result = "Done, with no new commit."
    return "\n\n".join([result, markdown.block(task.output or ""), footer])
