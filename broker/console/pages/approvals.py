"""The approver's inbox."""

from starlette.responses import Response

from broker.console.visit import Visit, page, redirect
from broker.shapes import PageQuery
from broker.shapes.approvals import ApprovalAnswer


@page("GET /approvals")
async def inbox(visit: Visit) -> Response:
    query = PageQuery.model_validate(visit.filled("cursor") | {"limit": 20})
    return await visit.render("approvals", approvals=await visit.services.approvals.pending(visit.caller, query))


@page("GET /approvals/count", live=True)
async def count(visit: Visit) -> Response:
    return await visit.render("approval_count")


@page("GET /approvals/{id}")
async def show(visit: Visit) -> Response:
    return await visit.render("approval", approval=await visit.services.approvals.get(visit.caller, visit["id"]))


@page("POST /approvals/{id}")
async def decide(visit: Visit) -> Response:
    answer = ApprovalAnswer.model_validate(visit.filled("decision", "reason"))
    decided = await visit.services.approvals.decide(visit.caller, visit["id"], answer)
    return redirect("/approvals", done=decided.status)
