"""`/metrics`."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from broker.doors.rest.endpoint import Call, endpoint
from broker.telemetry.metrics import REGISTRY


@endpoint("GET /metrics")
async def read_metrics(call: Call) -> Response:
    """Prometheus metrics. They show each team's spend, so they need `read metrics`."""
    await call.services.authority.require(call.caller, "read", "metrics")
    return Response(generate_latest(REGISTRY), media_type=CONTENT_TYPE_LATEST)
