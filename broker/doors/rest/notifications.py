"""`/v1/webhook-secret` and `/v1/notifications`."""

from broker.doors.rest.endpoint import Call, endpoint
from broker.shapes import Page, PageQuery
from broker.shapes.notifications import UndeliveredView, WebhookSecret


@endpoint("GET /v1/webhook-secret", WebhookSecret)
async def get_webhook_secret(call: Call) -> WebhookSecret:
    """Read the secret that signs your tasks' webhooks."""
    return await call.services.notifications.secret(call.caller)


@endpoint("POST /v1/webhook-secret/rotate", WebhookSecret)
async def rotate_webhook_secret(call: Call) -> WebhookSecret:
    """Replace your webhook secret, from the next delivery on."""
    return await call.services.notifications.secret(call.caller, renew=True)


@endpoint("GET /v1/notifications", Page[UndeliveredView], query=PageQuery)
async def list_undelivered(call: Call) -> Page[UndeliveredView]:
    """List the messages that have not been delivered, with the last error of each."""
    return await call.services.notifications.undelivered(call.caller, call.query)
