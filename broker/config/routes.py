"""How work reaches an executor: `executors:`, `routes:`, `checks:` and `schedules:`."""

from datetime import datetime
from typing import Literal
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import ConfigDict, Field, PositiveInt, field_validator

from broker.config.base import Name, Section
from broker.schemas.checks import MAX_REPAIRS
from broker.schemas.tasks import TaskRequest


class ExecutorConfig(Section):
    """The other keys are the adapter's settings, which the adapter checks."""

    model_config = ConfigDict(extra="allow")

    adapter: str
    max_running: PositiveInt | None = None
    """On each node. Default: 16 for an executor that starts processes, and no limit for others."""


class RouteConfig(Section):
    """It matches a task that has its kind, all its labels, and any of its data classes."""

    kind: Name | None = None
    labels: dict[Name, str] = Field(default_factory=dict)
    data: list[Name] = Field(default_factory=list)
    executors: list[Name] = Field(min_length=1)
    strategy: Literal["ordered", "cheapest_success"] = "ordered"


class ChecksConfig(Section):
    repairs: int = Field(default=1, ge=0, le=MAX_REPAIRS)
    """How often a failed check goes back to the agent, unless the task or its playbook says."""
    grader: Name | None = None
    """The model that judges rubrics. Default: the executor's."""


class ScheduleConfig(Section):
    cron: str
    timezone: ZoneInfo = ZoneInfo("UTC")
    principal: str
    """Whose task it is. Policy and budgets apply as if they had sent it."""
    task: TaskRequest

    @field_validator("cron")
    @classmethod
    def _five_fields(cls, cron: str) -> str:
        try:
            if len(cron.split()) == 5 and next(CronSim(cron, datetime(2024, 1, 1)), None):
                return cron
        except CronSimError:
            pass
        raise ValueError("give a cron line of five fields that is sometimes due, such as '0 9 * * mon-fri'")
