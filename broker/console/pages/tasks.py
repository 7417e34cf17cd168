"""The list of tasks."""

from typing import get_args

from pydantic import ConfigDict, TypeAdapter
from starlette.responses import Response

from broker.console.periods import DAY, Day
from broker.console.visit import Visit, page, redirect
from broker.shapes.tasks import Outcome, Status, TaskQuery

FILTERS = ("q", "status", "outcome", "kind", "executor", "team", "principal", "label", "parent")
PAGE = 50
_DAYS = TypeAdapter(dict[str, Day], config=ConfigDict(defer_build=True))


@page("GET /tasks")
async def show(visit: Visit) -> Response:
    filters = visit.filled(*FILTERS)
    if (words := filters.get("q", "")).startswith("task_") and words.isidentifier() and len(words) > 24:
        return redirect(f"/tasks/{words}")
    days = _DAYS.validate_python(visit.filled("first", "last"))
    span = {"from": days.get("first"), "to": days["last"] + DAY if "last" in days else None}
    query = TaskQuery.model_validate(filters | span | visit.filled("cursor") | {"limit": PAGE})
    found = await visit.services.tasks.page(visit.caller, query)
    choices = {"status": get_args(Status), "outcome": get_args(Outcome)}
    return await visit.render("tasks", tasks=found, filters=filters | days, choices=choices)
