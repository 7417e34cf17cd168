"""The list of tasks."""

from typing import get_args

from starlette.responses import Response

from broker.console.context import PageContext, page, redirect
from broker.console.periods import day_bounds
from broker.schemas.tasks import Outcome, Status, TaskQuery, TaskView
from broker.services.conversations import Thread

FILTERS = ("q", "status", "outcome", "kind", "executor", "team", "principal", "label", "parent")
PAGE = 50
MAX_READS = 10
"""A thread is listed by its newest turn alone, so one read of tasks may leave a page nearly empty."""


@page("GET /tasks", live=True)
async def show(context: PageContext) -> Response:
    filters = context.filled(*FILTERS)
    if (words := filters.get("q", "")).startswith("task_") and words.isidentifier() and len(words) > 24:
        return redirect(f"/tasks/{words}")
    days, found = context.filled("first", "last"), None
    rows, threads = list[TaskView](), dict[str, Thread]()
    with context.keeping_mistakes():
        asked = filters | day_bounds(days, context.zone) | context.filled("cursor") | {"limit": PAGE}
        for _ in range(MAX_READS):
            found = await context.services.tasks.page(context.caller, TaskQuery.model_validate(asked))
            threads |= await context.services.conversations.of(found.items)
            if filters or days:  # A search shows the turn that it found.
                rows = found.items
                break
            rows += [task for task in found.items if task.id not in threads or threads[task.id].ids[-1] == task.id]
            if not found.next or len(rows) >= PAGE // 2:
                break
            asked["cursor"] = found.next
    choices = {"status": get_args(Status), "outcome": get_args(Outcome)}
    return await context.render(
        "tasks", tasks=found, rows=rows, threads=threads, filters=filters | days, choices=choices
    )
