"""The list of tasks."""

from typing import get_args

from starlette.responses import Response

from broker.console.context import PageContext, page, redirect
from broker.console.periods import day_bounds
from broker.schemas.tasks import Outcome, Status, TaskQuery

FILTERS = ("q", "status", "outcome", "kind", "executor", "team", "principal", "label", "parent")
PAGE = 50


@page("GET /tasks", live=True)
async def show(context: PageContext) -> Response:
    filters = context.filled(*FILTERS)
    if (words := filters.get("q", "")).startswith("task_") and words.isidentifier() and len(words) > 24:
        return redirect(f"/tasks/{words}")
    days, found = context.filled("first", "last"), None
    with context.keeping_mistakes():
        asked = filters | day_bounds(days, context.zone) | context.filled("cursor") | {"limit": PAGE}
        found = await context.services.tasks.page(context.caller, TaskQuery.model_validate(asked))
    choices = {"status": get_args(Status), "outcome": get_args(Outcome)}
    listed = found.items if found else []
    threads = await context.services.conversations.of(listed)
    # A thread is listed by its newest turn, but a search shows the turn that it found.
    rows = [task for task in listed if filters or days or task.id not in threads or threads[task.id].ids[-1] == task.id]
    return await context.render(
        "tasks", tasks=found, rows=rows, threads=threads, filters=filters | days, choices=choices
    )
