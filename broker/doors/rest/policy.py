"""`/v1/policy` and `/v1/audit`."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page
from broker.shapes.policy import AuditEntry, AuditQuery, Draft, Explanation, PolicyDiff, PolicyView, Question


@endpoint("GET /v1/policy", PolicyView)
async def get_policy(call: Call) -> PolicyView:
    """Read the policy in force, its warnings, and why the latest edit was refused, if it was."""
    return await call.services.policies.in_force(call.caller)


@endpoint("POST /v1/policy/explain", Explanation, body=Question)
async def explain_policy(call: Call) -> Explanation:
    """Show the deciding rule and the role path. Asking about someone else needs `admin policy`."""
    return await call.services.policies.explain(call.caller, call.body)


@endpoint("POST /v1/policy/diff", PolicyDiff, body=Draft)
async def diff_policy(call: Call) -> PolicyDiff:
    """Judge a period's recorded decisions against a draft. It changes nothing."""
    return await call.services.policies.diff(call.caller, call.body)


@endpoint("GET /v1/audit", Page[AuditEntry], query=AuditQuery)
async def list_audit(call: Call) -> Page[AuditEntry]:
    """List policy decisions and admin actions, newest first."""
    return await call.services.policies.audit(call.caller, call.query)
