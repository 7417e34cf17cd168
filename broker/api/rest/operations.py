"""Erasure, restored tasks, nodes, metrics and notifications."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from broker.api.context import RequestContext
from broker.api.rest.endpoint import endpoint
from broker.schemas import Page, PageQuery
from broker.schemas.operations import ErasureRequest, ErasureView, NodeList, UndeliveredView, WebhookSecret
from broker.schemas.tasks import TaskView
from broker.services import monitoring, nodes, operations


@endpoint("POST /v1/erasures", ErasureView, body=ErasureRequest)
async def erase_tasks(context: RequestContext) -> ErasureView:
    """Erase the payloads and files of a task, or of all tasks with some labels. The ledger stays."""
    return await operations.erase(context.services, context.caller, context.body)


@endpoint("POST /v1/tasks/{id}/resume", TaskView)
async def resume_task(context: RequestContext) -> TaskView:
    """Let a task that was restored from a backup go on."""
    return await operations.resume(context.services, context.caller, context["id"])


@endpoint("GET /v1/nodes", NodeList)
async def list_nodes(context: RequestContext) -> NodeList:
    """List the nodes with their config versions and executors, and say how they differ. Needs `read metrics`."""
    return await nodes.listing(context.services, context.caller)


@endpoint("GET /metrics")
async def read_metrics(context: RequestContext) -> Response:
    """Prometheus metrics. They show each team's spend, so they need `read metrics`."""
    return Response(await monitoring.exposition(context.services, context.caller), media_type=CONTENT_TYPE_LATEST)


@endpoint("GET /v1/webhook-secret", WebhookSecret)
async def get_webhook_secret(context: RequestContext) -> WebhookSecret:
    """Read the secret that signs your tasks' webhooks."""
    return await context.services.notifications.secret(context.caller)


@endpoint("POST /v1/webhook-secret/rotate", WebhookSecret)
async def rotate_webhook_secret(context: RequestContext) -> WebhookSecret:
    """Replace your webhook secret, from the next delivery on."""
    return await context.services.notifications.secret(context.caller, renew=True)


@endpoint("GET /v1/notifications", Page[UndeliveredView], query=PageQuery)
async def list_undelivered(context: RequestContext) -> Page[UndeliveredView]:
    """List the messages that have not been delivered, with the last error of each."""
    return await context.services.notifications.undelivered(context.caller, context.query)
