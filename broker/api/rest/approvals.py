"""`/v1/approvals`."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page, PageQuery
from broker.schemas.approvals import ApprovalAnswer, ApprovalCount, ApprovalView


@endpoint("GET /v1/approvals", Page[ApprovalView], query=PageQuery)
async def list_approvals(context: RequestContext) -> Page[ApprovalView]:
    """List the pending approvals that you may decide, oldest first."""
    return await context.services.approvals.pending(context.caller, context.query)


@endpoint("POST /v1/approvals/{id}", ApprovalView, body=ApprovalAnswer)
async def decide_approval(context: RequestContext) -> ApprovalView:
    """Approve or deny."""
    return await context.services.approvals.decide(context.caller, context["id"], context.body)


@endpoint("GET /v1/approvals/count", ApprovalCount)
async def count_approvals(context: RequestContext) -> ApprovalCount:
    """Count the pending approvals that you may decide."""
    return await context.services.approvals.count(context.caller)


@endpoint("GET /v1/approvals/{id}", ApprovalView)
async def get_approval(context: RequestContext) -> ApprovalView:
    """Read an approval, also after it has been decided."""
    return await context.services.approvals.get(context.caller, context["id"])
