"""`/v1/policy` and `/v1/audit`."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.policy import AuditEntry, AuditQuery, Draft, Explanation, PolicyDiff, PolicyView, Question


@endpoint("GET /v1/policy", PolicyView)
async def get_policy(context: RequestContext) -> PolicyView:
    """Read the policy in force, its warnings, and why the latest edit was refused, if it was."""
    return await context.services.policies.in_force(context.caller)


@endpoint("POST /v1/policy/explain", Explanation, body=Question)
async def explain_policy(context: RequestContext) -> Explanation:
    """Show the deciding rule and the role path. Asking about someone else needs `admin policy`."""
    return await context.services.policies.explain(context.caller, context.body)


@endpoint("POST /v1/policy/diff", PolicyDiff, body=Draft)
async def diff_policy(context: RequestContext) -> PolicyDiff:
    """Judge a period's recorded decisions against a draft. It changes nothing."""
    return await context.services.policies.diff(context.caller, context.body)


@endpoint("GET /v1/audit", Page[AuditEntry], query=AuditQuery)
async def list_audit(context: RequestContext) -> Page[AuditEntry]:
    """List policy decisions and admin actions, newest first."""
    return await context.services.policies.audit(context.caller, context.query)
