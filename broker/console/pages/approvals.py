"""The approver's inbox."""

from starlette.responses import Response

from broker.console.context import PageContext, page, redirect
from broker.schemas import PageQuery
from broker.schemas.approvals import ApprovalAnswer, ApprovalView, DecisionView

EARLIER_SHOWN = 5


@page("GET /approvals")
async def inbox(context: PageContext) -> Response:
    query = PageQuery.model_validate(context.filled("cursor") | {"limit": 20})
    pending = await context.services.approvals.pending(context.caller, query)
    return await context.render("approvals", approvals=pending, earlier=await _earlier(context, pending.items))


@page("GET /approvals/decided")
async def show_decided(context: PageContext) -> Response:
    query = PageQuery.model_validate(context.filled("cursor") | {"limit": 50})
    return await context.render("decided", decisions=await context.services.approvals.decided(context.caller, query))


@page("GET /approvals/count", live=True)
async def count(context: PageContext) -> Response:
    return await context.render("approval_count")


@page("GET /approvals/{id}")
async def show(context: PageContext) -> Response:
    approval = await context.services.approvals.get(context.caller, context["id"])
    may_decide = await context.services.approvals.may_decide(context.caller, approval.id)
    return await context.render(
        "approval", approval=approval, may_decide=may_decide, earlier=await _earlier(context, [approval])
    )


@page("POST /approvals/{id}")
async def decide(context: PageContext) -> Response:
    answer = ApprovalAnswer.model_validate(context.filled("decision", "reason", "messages_seen"))
    decided = await context.services.approvals.decide(context.caller, context["id"], answer)
    return redirect("/approvals", done=decided.status)


async def _earlier(context: PageContext, shown: list[ApprovalView]) -> dict[str, list[DecisionView]]:
    """For each approval, what was decided before it in the same task."""
    decided, caller = context.services.approvals.decided, context.caller
    return {
        each.id: (await decided(caller, PageQuery(cursor=each.id, limit=EARLIER_SHOWN), each.task_id)).items
        for each in shown
        if each.task_id
    }
