"""Executors, keys, schedules, memory, undelivered messages and the audit log."""

from starlette.responses import Response

from broker.console.visit import Visit, page, redirect
from broker.shapes import PageQuery
from broker.shapes.identity import KeyQuery, KeyRequest, NewKey, Rotation
from broker.shapes.policy import AuditQuery


@page("GET /admin/executors")
async def executors(visit: Visit) -> Response:
    return await visit.render("executors", executors=visit.services.outcomes.executors(visit.caller))


@page("GET /admin/keys")
async def keys(visit: Visit) -> Response:
    return await _keys(visit, None)


@page("POST /admin/keys")
async def create_key(visit: Visit) -> Response:
    request = KeyRequest.model_validate(visit.filled("principal", "expires_in_s"))
    return await _keys(visit, await visit.services.keys.create(visit.caller, request))


@page("POST /admin/keys/{id}/rotate")
async def rotate_key(visit: Visit) -> Response:
    return await _keys(visit, await visit.services.keys.rotate(visit.caller, visit["id"], Rotation()))


@page("POST /admin/keys/{id}/revoke")
async def revoke_key(visit: Visit) -> Response:
    await visit.services.keys.revoke(visit.caller, visit["id"])
    return redirect("/admin/keys", done="revoked")


async def _keys(visit: Visit, made: NewKey | None) -> Response:
    query = KeyQuery.model_validate(visit.filled("principal", "cursor"))
    return await visit.render("keys", keys=await visit.services.keys.page(visit.caller, query), made=made)


@page("GET /admin/schedules")
async def schedules(visit: Visit) -> Response:
    return await visit.render("schedules", schedules=await visit.services.outcomes.schedules(visit.caller))


@page("GET /admin/memory")
async def memory(visit: Visit) -> Response:
    query = PageQuery.model_validate(visit.filled("cursor"))
    return await visit.render("memory", memories=await visit.services.notes.memories(visit.caller, query))


@page("POST /admin/memory/{id}/forget")
async def forget(visit: Visit) -> Response:
    await visit.services.notes.forget(visit.caller, visit["id"])
    return redirect("/admin/memory", done="forgotten")


@page("GET /admin/notifications")
async def notifications(visit: Visit) -> Response:
    query = PageQuery.model_validate(visit.filled("cursor"))
    messages = await visit.services.notifications.undelivered(visit.caller, query)
    return await visit.render("notifications", messages=messages)


@page("GET /admin/audit")
async def audit(visit: Visit) -> Response:
    query = AuditQuery.model_validate(visit.filled("type", "principal", "task", "action", "effect", "cursor"))
    return await visit.render("audit", entries=await visit.services.policies.audit(visit.caller, query))
