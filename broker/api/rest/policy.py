"""`/v1/policy` and `/v1/audit`."""

from starlette.responses import Response

from broker.api.context import RequestContext
from broker.api.http import attachment
from broker.api.rest.endpoint import endpoint
from broker.schemas import NumberedPageQuery, Page
from broker.schemas.policy import (
    AuditEntry,
    AuditExportQuery,
    AuditQuery,
    Draft,
    DraftWithTests,
    Explanation,
    PolicyDiff,
    PolicyReview,
    PolicySave,
    PolicyVersion,
    PolicyView,
    Question,
    Rollback,
    VersionDetail,
)
from broker.services.policy_edits import version_number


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
    return await context.services.policy_edits.diff(context.caller, context.body)


@endpoint("POST /v1/policy/review", PolicyReview, body=DraftWithTests)
async def review_policy(context: RequestContext) -> PolicyReview:
    """The same, with the change to the text, the policy's tests, and whether you could save it."""
    return await context.services.policy_edits.review(context.caller, context.body)


@endpoint("PUT /v1/policy", VersionDetail, body=PolicySave)
async def save_policy(context: RequestContext) -> VersionDetail:
    """Write the policy files and put them in force."""
    return await context.services.policy_edits.save(context.caller, context.body)


@endpoint("GET /v1/policy/versions", Page[PolicyVersion], query=NumberedPageQuery)
async def list_policy_versions(context: RequestContext) -> Page[PolicyVersion]:
    """List the versions that have been in force, newest first."""
    return await context.services.policy_edits.versions(context.caller, context.query)


@endpoint("GET /v1/policy/versions/{number}", VersionDetail)
async def get_policy_version(context: RequestContext) -> VersionDetail:
    """Read a version's files, and what it changed."""
    return await context.services.policy_edits.version(context.caller, version_number(context["number"]))


@endpoint("POST /v1/policy/versions/{number}/restore", VersionDetail, body=Rollback)
async def restore_policy_version(context: RequestContext) -> VersionDetail:
    """Save an earlier version again, as a new one."""
    return await context.services.policy_edits.roll_back(
        context.caller, version_number(context["number"]), context.body
    )


@endpoint("GET /v1/audit", Page[AuditEntry], query=AuditQuery)
async def list_audit(context: RequestContext) -> Page[AuditEntry]:
    """List policy decisions and admin actions, newest first."""
    return await context.services.audit.page(context.caller, context.query)


@endpoint("GET /v1/audit/export", query=AuditExportQuery)
async def export_audit(context: RequestContext) -> Response:
    """Get the entries that match as CSV or XLSX, oldest first."""
    file = await context.services.audit.export(context.caller, context.query)
    return attachment(file, f"audit.{context.query.format}")
