"""The Python client. It imports nothing of the server."""

from broker.client.blocking import Client
from broker.client.operations import AsyncClient
from broker.errors import BrokerError, Unreachable
from broker.schemas.tasks import EventView, TaskRequest, TaskView

__all__ = ["AsyncClient", "BrokerError", "Client", "EventView", "TaskRequest", "TaskView", "Unreachable"]
