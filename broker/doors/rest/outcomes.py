"""Outcomes, feedback, playbooks, executors, routes, schedules and replay."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page
from broker.shapes.outcomes import ExecutorView, Feedback, OutcomeQuery, OutcomeRow, RoutePreview
from broker.shapes.playbooks import PlaybookView
from broker.shapes.replay import Rerun, Step, StepQuery
from broker.shapes.schedules import ScheduleView
from broker.shapes.tasks import TaskRequest, TaskView


@endpoint("GET /v1/outcomes", Page[OutcomeRow], query=OutcomeQuery)
async def report_outcomes(call: Call) -> Page[OutcomeRow]:
    """Success rate, cost per success, duration and sample size."""
    return await call.services.outcomes.report(call.caller, call.query)


@endpoint("POST /v1/tasks/{id}/feedback", TaskView, body=Feedback)
async def give_feedback(call: Call) -> TaskView:
    """Say whether an ended task's result was accepted."""
    return await call.services.outcomes.give_feedback(call.caller, call["id"], call.body)


@endpoint("POST /v1/routes/preview", RoutePreview, body=TaskRequest)
async def preview_route(call: Call) -> RoutePreview:
    """Show where a task would go, and why, without running it."""
    return await call.services.outcomes.preview(call.caller, call.body)


@endpoint("GET /v1/playbooks", Page[PlaybookView])
async def list_playbooks(call: Call) -> Page[PlaybookView]:
    """List the playbooks that you might submit."""
    return Page(items=call.services.outcomes.playbooks(call.caller))


@endpoint("GET /v1/executors", Page[ExecutorView])
async def list_executors(call: Call) -> Page[ExecutorView]:
    """List the executors that you might run, with their guarantees and their health on this node."""
    return Page(items=call.services.outcomes.executors(call.caller))


@endpoint("GET /v1/schedules", Page[ScheduleView])
async def list_schedules(call: Call) -> Page[ScheduleView]:
    """List the schedules that run as you or, with `admin tasks`, all of them."""
    return Page(items=await call.services.outcomes.schedules(call.caller))


@endpoint("GET /v1/tasks/{id}/steps", Page[Step], query=StepQuery)
async def list_steps(call: Call) -> Page[Step]:
    """List the exact request and result of each model call and tool call."""
    return await call.services.replays.steps(call.caller, call["id"], call.query)


@endpoint("POST /v1/tasks/{id}/rerun", Rerun)
async def rerun_task(call: Call) -> Rerun:
    """Rerun a loop task on its recorded replies, under today's loop and policy, and show the first difference."""
    return await call.services.replays.rerun(call.caller, call["id"])
