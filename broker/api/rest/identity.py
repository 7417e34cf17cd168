"""`/v1/me` and `/v1/keys`."""

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page
from broker.schemas.identity import CallerView, KeyQuery, KeyRequest, KeyView, NewKey, Rotation


@endpoint("GET /v1/me", CallerView)
async def get_caller(context: RequestContext) -> CallerView:
    """Show who the broker takes you for."""
    return context.services.authority.describe(context.caller)


@endpoint("GET /v1/keys", Page[KeyView], query=KeyQuery)
async def list_keys(context: RequestContext) -> Page[KeyView]:
    """List keys, without their secrets."""
    return await context.services.keys.page(context.caller, context.query)


@endpoint("POST /v1/keys", NewKey, body=KeyRequest, status=201)
async def create_key(context: RequestContext) -> NewKey:
    """Make a key."""
    return await context.services.keys.create(context.caller, context.body)


@endpoint("POST /v1/keys/{id}/rotate", NewKey, body=Rotation, status=201)
async def rotate_key(context: RequestContext) -> NewKey:
    """Make a key to replace this one, which then expires."""
    return await context.services.keys.rotate(context.caller, context["id"], context.body)


@endpoint("POST /v1/keys/{id}/revoke", KeyView)
async def revoke_key(context: RequestContext) -> KeyView:
    """Revoke a key at once."""
    return await context.services.keys.revoke(context.caller, context["id"])
