"""The approver's inbox."""

from starlette.responses import Response

from broker.console.context import PageContext, page, redirect
from broker.schemas import PageQuery
from broker.schemas.approvals import ApprovalAnswer


@page("GET /approvals")
async def inbox(context: PageContext) -> Response:
    query = PageQuery.model_validate(context.filled("cursor") | {"limit": 20})
    return await context.render("approvals", approvals=await context.services.approvals.pending(context.caller, query))


@page("GET /approvals/count", live=True)
async def count(context: PageContext) -> Response:
    return await context.render("approval_count")


@page("GET /approvals/{id}")
async def show(context: PageContext) -> Response:
    return await context.render(
        "approval", approval=await context.services.approvals.get(context.caller, context["id"])
    )


@page("POST /approvals/{id}")
async def decide(context: PageContext) -> Response:
    answer = ApprovalAnswer.model_validate(context.filled("decision", "reason", "messages_seen"))
    decided = await context.services.approvals.decide(context.caller, context["id"], answer)
    return redirect("/approvals", done=decided.status)
