"""What operators see and do: erasures, nodes, schedules and undelivered messages."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from broker.schemas import Incoming, Outgoing, Page


class ErasureRequest(Incoming):
    task: str | None = Field(default=None, pattern=r"^\w{1,100}$")
    labels: dict[str, str] = Field(default_factory=dict)
    """A task must have them all."""
    session: str | None = Field(default=None, pattern=r"^\w{1,100}$")
    """A session's id. The arguments of its calls are erased."""
    calls_of: str | None = Field(default=None, pattern=r"^[^\x00-\x1f]{1,300}$")
    """A principal. The same for all its calls outside tasks, in a session or not."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.task) + bool(self.labels) + bool(self.session) + bool(self.calls_of) != 1:
            raise ValueError("give one of `task`, `labels`, `session` and `calls_of`")
        return self


class ErasureView(BaseModel):
    erased: list[str]
    unfinished: list[str]
    """These match too. Cancel them or let them end, then ask again."""


class NodeView(Outgoing):
    id: str
    name: str
    """Its host and process id."""
    status: Literal["alive", "silent"]
    """A node that has gone silent is listed for five minutes."""
    release: str
    started_at: str
    seen_at: str
    config_version: str
    """A hash of the config, policy, playbooks and skills in force, without API keys and settings for one node."""
    policy_version: str
    executors: list[str]
    """Those whose tasks it takes."""
    unavailable: dict[str, str]
    """Those that it is meant to run and cannot, each with the reason."""
    has_sandbox: bool
    reload_error: str | None


class NodeList(Page[NodeView]):
    warnings: list[str]
    """How the living nodes differ, and what none of them runs."""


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
    """Why the last tick was refused, or its task failed."""
    last_status: str | None
    """That of the last tick's task, or `refused`."""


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
