"""Outcomes, feedback, playbooks, executors, routes, schedules and replay."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.operations import ScheduleView
from broker.schemas.outcomes import ExecutorView, Feedback, OutcomeQuery, OutcomeRow, RoutePreview
from broker.schemas.playbooks import PlaybookView
from broker.schemas.replay import Rerun, Step, StepQuery
from broker.schemas.tasks import TaskRequest, TaskView


@endpoint("GET /v1/outcomes", Page[OutcomeRow], query=OutcomeQuery)
async def report_outcomes(context: RequestContext) -> Page[OutcomeRow]:
    """Success rate, cost per success, duration and sample size."""
    return await context.services.outcomes.report(context.caller, context.query)


@endpoint("POST /v1/tasks/{id}/feedback", TaskView, body=Feedback)
async def give_feedback(context: RequestContext) -> TaskView:
    """Say whether an ended task's result was accepted."""
    return await context.services.outcomes.give_feedback(context.caller, context["id"], context.body)


@endpoint("POST /v1/routes/preview", RoutePreview, body=TaskRequest)
async def preview_route(context: RequestContext) -> RoutePreview:
    """Show where a task would go, and why, without running it."""
    return await context.services.outcomes.preview(context.caller, context.body)


@endpoint("GET /v1/playbooks", Page[PlaybookView])
async def list_playbooks(context: RequestContext) -> Page[PlaybookView]:
    """List the playbooks that you might submit."""
    return Page(items=context.services.outcomes.playbooks(context.caller))


@endpoint("GET /v1/executors", Page[ExecutorView])
async def list_executors(context: RequestContext) -> Page[ExecutorView]:
    """List the executors that you might run or, with `admin tasks`, all, with their guarantees and their health."""
    return Page(items=await context.services.outcomes.executor_health(context.caller))


@endpoint("GET /v1/schedules", Page[ScheduleView])
async def list_schedules(context: RequestContext) -> Page[ScheduleView]:
    """List the schedules that run as you or, with `admin tasks`, all of them."""
    return Page(items=await context.services.outcomes.schedules(context.caller))


@endpoint("GET /v1/tasks/{id}/steps", Page[Step], query=StepQuery)
async def list_steps(context: RequestContext) -> Page[Step]:
    """List the exact request and result of each model call and tool call."""
    return await context.services.replays.steps(context.caller, context["id"], context.query)


@endpoint("POST /v1/tasks/{id}/rerun", Rerun)
async def rerun_task(context: RequestContext) -> Rerun:
    """Rerun a loop task on its recorded replies, under today's loop and policy, and show the first difference."""
    return await context.services.replays.rerun(context.caller, context["id"])
