"""The list of tasks."""

from typing import get_args

from starlette.responses import Response

from broker.console.visit import Visit, page, redirect
from broker.shapes.tasks import Outcome, Status, TaskQuery

FILTERS = ("q", "status", "outcome", "kind", "executor", "team", "principal", "label", "parent")
PAGE = 50


@page("GET /tasks")
async def show(visit: Visit) -> Response:
    filters = visit.filled(*FILTERS)
    if (words := filters.get("q", "")).startswith("task_") and words.isidentifier() and len(words) > 24:
        return redirect(f"/tasks/{words}")
    query = TaskQuery.model_validate(filters | visit.filled("cursor") | {"limit": PAGE})
    found = await visit.services.tasks.page(visit.caller, query)
    choices = {"status": get_args(Status), "outcome": get_args(Outcome)}
    return await visit.render("tasks", tasks=found, filters=filters, choices=choices, is_short=len(found.items) < PAGE)
