"""`/v1/approvals`."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page, PageQuery
from broker.shapes.approvals import ApprovalAnswer, ApprovalView


@endpoint("GET /v1/approvals", Page[ApprovalView], query=PageQuery)
async def list_approvals(call: Call) -> Page[ApprovalView]:
    """List the pending approvals that you may decide, oldest first."""
    return await call.services.approvals.pending(call.caller, call.query)


@endpoint("POST /v1/approvals/{id}", ApprovalView, body=ApprovalAnswer)
async def decide_approval(call: Call) -> ApprovalView:
    """Approve or deny."""
    return await call.services.approvals.decide(call.caller, call["id"], call.body)
