"""`executors:`, `routes:` and `checks:`."""

from typing import Literal

from pydantic import ConfigDict, Field, PositiveInt

from broker.config.base import Name, Section
from broker.shapes.checks import MAX_REPAIRS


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
