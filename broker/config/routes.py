"""`executors:` and `routes:`."""

from pydantic import ConfigDict, Field

from broker.config.base import Name, Section


class ExecutorConfig(Section):
    """The other keys are the adapter's settings, which the adapter checks."""

    model_config = ConfigDict(extra="allow")

    adapter: str


class RouteConfig(Section):
    kind: Name | None = None
    executors: list[Name] = Field(min_length=1)
