"""The audit log, day by day."""

from typing import Any

from starlette.responses import Response

from broker.api.http import attachment
from broker.console.context import PageContext, address, page
from broker.console.periods import day_bounds
from broker.ledger.audit_wording import RIGHTS
from broker.schemas.policy import AuditEntry, AuditExportQuery, AuditQuery

_RESULTS = {"approvals.approve": "approved", "approvals.deny": "denied", "top_up.request": "asked"}
_EFFECTS = {"allow": "allowed", "ask": "asked", "deny": "refused"}


@page("GET /admin/audit")
async def show(context: PageContext) -> Response:
    query = AuditQuery()
    with context.keeping_mistakes():
        query = AuditQuery.model_validate(_filters(context) | context.filled("cursor"))
    entries = await context.services.audit.page(context.caller, query)
    return await context.render("audit", entries=entries, result_of=_result, links_of=_links)


@page("GET /admin/audit/export")
async def export(context: PageContext) -> Response:
    query = AuditExportQuery.model_validate(_filters(context) | context.filled("format") | {"tz": context.zone})
    return attachment(await context.services.audit.export(context.caller, query), f"audit.{query.format}")


def _filters(context: PageContext) -> dict[str, Any]:
    moments = day_bounds(context.filled("first", "last"), context.zone)
    given = context.filled("type", "principal", "task", "action", "effect", "rights_checks")
    return {"rights_checks": given.get("action") in RIGHTS} | given | moments


def _result(entry: AuditEntry) -> str:
    if entry.effect == "allow" and entry.action in RIGHTS:
        return "has_the_right"
    if entry.effect == "ask" and entry.detail.get("approval") in ("approved", "denied"):
        return "allowed" if entry.detail["approval"] == "approved" else "refused"
    return _EFFECTS.get(entry.effect or "") or _RESULTS.get(entry.action, "admin_action")


def _links(entry: AuditEntry) -> dict[str, str]:
    """To what the entry is about, by name."""
    family, _, name = entry.object.partition("/")
    task_id = entry.task_id or (entry.object if entry.action in ("tasks.cancel", "tasks.resume") else None)
    links = {
        "Task": task_id and f"/tasks/{task_id}",
        "Approval": entry.action.startswith("approvals.") and f"/approvals/{entry.object}",
        "Key": entry.action.startswith("keys.") and f"/admin/keys/{entry.object}",
        "Budget": family == "budget" and address("/budgets", q=name),
        "Version": entry.action == "policy.reload"
        and "number" in entry.detail
        and f"/admin/policy/versions/{entry.detail['number']}",
    }
    return {label: link for label, link in links.items() if isinstance(link, str)}
