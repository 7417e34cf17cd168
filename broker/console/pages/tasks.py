"""The list of tasks."""

from typing import get_args

from pydantic import ConfigDict, TypeAdapter
from starlette.responses import Response

from broker.console.context import PageContext, page, redirect
from broker.console.periods import DAY, Day
from broker.schemas.tasks import Outcome, Status, TaskQuery

FILTERS = ("q", "status", "outcome", "kind", "executor", "team", "principal", "label", "parent")
PAGE = 50
_DAYS = TypeAdapter(dict[str, Day], config=ConfigDict(defer_build=True))


@page("GET /tasks")
async def show(context: PageContext) -> Response:
    filters = context.filled(*FILTERS)
    if (words := filters.get("q", "")).startswith("task_") and words.isidentifier() and len(words) > 24:
        return redirect(f"/tasks/{words}")
    days = _DAYS.validate_python(context.filled("first", "last"))
    span = {"from": days.get("first"), "to": days["last"] + DAY if "last" in days else None}
    query = TaskQuery.model_validate(filters | span | context.filled("cursor") | {"limit": PAGE})
    found = await context.services.tasks.page(context.caller, query)
    choices = {"status": get_args(Status), "outcome": get_args(Outcome)}
    return await context.render("tasks", tasks=found, filters=filters | days, choices=choices)
