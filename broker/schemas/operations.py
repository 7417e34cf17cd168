"""What operators see and do: erasures, schedules and undelivered messages."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from broker.schemas import Incoming, Outgoing


class ErasureRequest(Incoming):
    task: str | None = Field(default=None, pattern=r"^\w{1,100}$")
    labels: dict[str, str] = Field(default_factory=dict)
    """A task must have them all."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.task) == bool(self.labels):
            raise ValueError("give either `task` or `labels`")
        return self


class ErasureView(BaseModel):
    erased: list[str]
    unfinished: list[str]
    """These match too. Cancel them or let them end, then ask again."""


class ScheduleView(Outgoing):
    name: str
    cron: str
    timezone: str
    principal: str
    kind: str
    next_at: str | None
    last_at: str | None
    last_task_id: str | None
    last_error: str | None
    """Why the last tick was refused."""


class WebhookSecret(Outgoing):
    secret: str
    """Signs the webhooks of the tasks that you submit."""


class UndeliveredView(Outgoing):
    id: str
    target: str
    topic: str
    created_at: str
    attempts: int
    next_attempt_at: str | None
    """Null once it has been given up."""
    last_error: str | None
