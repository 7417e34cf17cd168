"""`/v1/me` and `/v1/keys`."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page
from broker.shapes.identity import CallerView, KeyQuery, KeyRequest, KeyView, NewKey, Rotation


@endpoint("GET /v1/me", CallerView)
async def get_caller(call: Call) -> CallerView:
    """Show who the broker takes you for."""
    return call.services.authority.describe(call.caller)


@endpoint("GET /v1/keys", Page[KeyView], query=KeyQuery)
async def list_keys(call: Call) -> Page[KeyView]:
    """List keys, without their secrets."""
    return await call.services.keys.page(call.caller, call.query)


@endpoint("POST /v1/keys", NewKey, body=KeyRequest, status=201)
async def create_key(call: Call) -> NewKey:
    """Make a key."""
    return await call.services.keys.create(call.caller, call.body)


@endpoint("POST /v1/keys/{id}/rotate", NewKey, body=Rotation, status=201)
async def rotate_key(call: Call) -> NewKey:
    """Make a key to replace this one, which then expires."""
    return await call.services.keys.rotate(call.caller, call["id"], call.body)


@endpoint("POST /v1/keys/{id}/revoke", KeyView)
async def revoke_key(call: Call) -> KeyView:
    """Revoke a key at once."""
    return await call.services.keys.revoke(call.caller, call["id"])
