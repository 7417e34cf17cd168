"""`/v1/me`, `/v1/keys` and `/v1/teams`."""

from broker.api.context import RequestContext
from broker.api.http import idempotency_key
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.identity import CallerView, KeyDetail, KeyQuery, KeyRequest, KeyView, NewKey, Rotation
from broker.schemas.teams import NewTeam, TeamRequest


@endpoint("GET /v1/me", CallerView)
async def get_caller(context: RequestContext) -> CallerView:
    """Show who the broker takes you for."""
    return context.services.authority.describe(context.caller)


@endpoint("GET /v1/keys", Page[KeyView], query=KeyQuery)
async def list_keys(context: RequestContext) -> Page[KeyView]:
    """List keys, without their secrets."""
    return await context.services.keys.page(context.caller, context.query)


@endpoint("GET /v1/keys/{id}", KeyDetail)
async def get_key(context: RequestContext) -> KeyDetail:
    """Show a key's roles, the rules that apply to it and the budgets that cover it."""
    return await context.services.keys.get(context.caller, context["id"])


@endpoint("POST /v1/teams", NewTeam, body=TeamRequest, status=201)
async def set_up_team(context: RequestContext) -> NewTeam:
    """Add a team's rules to the policy, with its budget and its first key."""
    return await context.services.teams.set_up(context.caller, context.body)


@endpoint("POST /v1/keys", NewKey, body=KeyRequest, status=201)
async def create_key(context: RequestContext) -> NewKey:
    """Make a key. Takes the header `Idempotency-Key`."""
    return await context.services.keys.create(context.caller, context.body, idempotency_key(context.request.headers))


@endpoint("POST /v1/keys/{id}/rotate", NewKey, body=Rotation, status=201)
async def rotate_key(context: RequestContext) -> NewKey:
    """Make a key to replace this one, which then expires. Takes the header `Idempotency-Key`."""
    once = idempotency_key(context.request.headers)
    return await context.services.keys.rotate(context.caller, context["id"], context.body, once)


@endpoint("POST /v1/keys/{id}/revoke", KeyView)
async def revoke_key(context: RequestContext) -> KeyView:
    """Revoke a key at once."""
    return await context.services.keys.revoke(context.caller, context["id"])
