"""`/v1/approvals`."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page, PageQuery
from broker.shapes.approvals import ApprovalAnswer, ApprovalCount, ApprovalView


@endpoint("GET /v1/approvals", Page[ApprovalView], query=PageQuery)
async def list_approvals(call: Call) -> Page[ApprovalView]:
    """List the pending approvals that you may decide, oldest first."""
    return await call.services.approvals.pending(call.caller, call.query)


@endpoint("POST /v1/approvals/{id}", ApprovalView, body=ApprovalAnswer)
async def decide_approval(call: Call) -> ApprovalView:
    """Approve or deny."""
    return await call.services.approvals.decide(call.caller, call["id"], call.body)


@endpoint("GET /v1/approvals/count", ApprovalCount)
async def count_approvals(call: Call) -> ApprovalCount:
    """Count the pending approvals that you may decide."""
    return await call.services.approvals.count(call.caller)


@endpoint("GET /v1/approvals/{id}", ApprovalView)
async def get_approval(call: Call) -> ApprovalView:
    """Read an approval, also after it has been decided."""
    return await call.services.approvals.get(call.caller, call["id"])
