"""What the OpenAI, MCP and A2A APIs all say of a task, and how they read a request."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from broker.errors import BrokerError, describe
from broker.executor import Json
from broker.schemas.tasks import TaskView
from broker.services import Services

Shape = TypeVar("Shape", bound=BaseModel)

SUMMARY = {"id", "status", "waiting_for", "waiting", "outcome", "stop_reason", "output", "error", "parsed_output"}
SUMMARY |= {"checks", "changed_files", "executor", "cost_usd", "estimated_usd", "trace_id"}


def checked(shape: type[Shape], value: Any, *place: str) -> Shape:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        raise BrokerError(422, "invalid_request", describe(error, *place)) from None


def public_url(services: Services, request: Request) -> str:
    return services.runtime.config.public_url or f"{request.scope['scheme']}://{request.headers.get('host', '')}"


def link(task: TaskView, base_url: str) -> str:
    """The console's page where a person can act on the task."""
    if approval := (task.waiting or {}).get("approval_id"):
        return f"{base_url}/approvals/{approval}"
    return f"{base_url}/tasks/{task.id}{'/screen' if task.waiting_for == 'screen' else ''}"


def summary(task: TaskView, base_url: str) -> Json:
    return task.model_dump(mode="json", include=SUMMARY) | {"url": link(task, base_url)}


def question(task: TaskView) -> str:
    return str((task.waiting or {}).get("question", ""))


def notice(task: TaskView, base_url: str) -> str:
    """Stands in for the answer of a task that has none."""
    match task.waiting_for or task.status:
        case "approval":
            state = "has not finished: it waits for a person's approval."
        case "input":
            state = f"has not finished: it waits for an answer. It asks: {question(task)}"
        case "screen":
            state = "has not finished: it waits for a person to take control of its screen."
        case "budget":
            state = "has not finished: it waits for a budget to be raised or renewed."
        case "rate_limit":
            state = "has not finished: it waits for its provider's rate limit, and will go on by itself."
        case "forge":
            state = "has not finished: it cannot reach its forge, and will try again by itself."
        case "connection":
            state = f"has not finished: {(task.waiting or {}).get('reason')}"
        case "pause":
            state = "has not finished: an admin has paused it, and it will go on afterwards."
        case "operator":
            state = "has not finished: it was restored from a backup, and waits for an operator to resume it."
        case "failed":
            state = f"failed ({task.stop_reason}). {task.error}"
        case "cancelled":
            state = "was cancelled."
        case _:
            state = "is still at work."
    return f"Task {task.id} {state}\nSee {link(task, base_url)}"
