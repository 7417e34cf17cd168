"""What work may take: `limits:`, `max_limits:`, `sandbox:`, `budgets:` and `rate_limits:`."""

import json
import re
from decimal import Decimal
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from broker.config.base import Section
from broker.config.workspaces import ImageName
from broker.executor import ConfigPath
from broker.schemas import ShortText
from broker.util.money import Usd


class Limits(Section):
    max_cost_usd: Usd = Decimal(1)
    max_steps: int = Field(default=50, gt=0, le=10**6)
    timeout_s: float = Field(default=900, gt=0, le=10**7)


class MaxLimits(Limits):
    max_cost_usd: Usd = Decimal(100)
    max_steps: int = Field(default=1000, gt=0, le=10**6)
    timeout_s: float = Field(default=86_400, gt=0, le=10**7)


class SandboxConfig(Section):
    backend: str | None = None
    """`bubblewrap`, `container` or a plugin's name. Default: the first that works."""
    engine: Literal["podman", "docker"] | None = None
    """Default: the first that works."""
    image: ImageName | None = None
    """For clones, and for tasks whose environment names none."""
    runtime: str | None = Field(default=None, pattern=r"^[\w/][\w./-]*$")
    """The engine's name for an OCI runtime, such as gVisor's `runsc`."""
    mounts: list[ConfigPath] = Field(default_factory=list)
    """Folders that every confined process may read."""
    max_memory_mb: PositiveInt = 4096
    max_processes: PositiveInt = 512
    max_cpus: PositiveInt | None = None
    """The cores that all sandboxes share. Default: all but one, and at least two."""
    max_disk_mb: PositiveInt = 10_240
    """A task's workspace and its agent's HOME."""
    min_free_disk_mb: int = Field(default=1024, ge=0)
    max_file_mb: PositiveInt = 2048
    max_workspace_mb: PositiveInt = 2048
    max_workspace_files: PositiveInt = 200_000
    """The most that a repository or an archive may unpack to."""
    max_output_mb: PositiveInt = 16
    """The longest line that an agent may write, and the most that a command may print."""

    @property
    def container_settings(self) -> list[str]:
        """Those that are set."""
        return [name for name in ("engine", "image", "runtime") if getattr(self, name)]


Period = Literal["day", "week", "month", "total"]


def _as_written(code: object) -> str:
    if not isinstance(code, str):
        raise ValueError("put quotes round it, since YAML reads 0042 as 42")
    return code.strip()


CostCentre = Annotated[ShortText, BeforeValidator(_as_written)]


class BudgetConfig(Section):
    subject: str = Field(alias="for", min_length=1)
    """A principal, a role, `label:KEY=VALUE` or `*`."""
    limit_usd: Usd
    per: Period = "month"
    each: Literal["principal"] | None = None
    timezone: ZoneInfo = ZoneInfo("UTC")

    @field_validator("subject")
    @classmethod
    def _can_cover_something(cls, subject: str) -> str:
        if subject.startswith("label:"):
            if not re.fullmatch(r"label:[\w.-]+=.+", subject):
                raise ValueError("write a label as label:KEY=VALUE")
        elif "*" in subject and subject != "*":
            raise ValueError("a budget takes no pattern; name one principal or role, or write * alone")
        return subject

    def as_text(self) -> str:
        """Its settings, as they stand between the braces of a line of YAML."""
        limit, each = f"{self.limit_usd.normalize():f}", f"each: {self.each}, " if self.each else ""
        subject = json.dumps(self.subject, ensure_ascii=False)
        return f"for: {subject}, {each}limit_usd: {limit}, per: {self.per}, timezone: {self.timezone.key}"


class RateLimitConfig(Section):
    subject: str = Field(alias="for", min_length=1)
    """A principal, a role or `*`."""
    each: Literal["principal", "team"] | None = None
    """Default: all whom it covers share one allowance."""
    requests_per_minute: int | None = Field(default=None, gt=0, le=10**7)
    """Every request with a key or an OIDC token, direct model calls included."""
    tasks_per_minute: int | None = Field(default=None, gt=0, le=10**7)
    concurrent_tasks: int | None = Field(default=None, gt=0, le=10**7)
    """Tasks that are queued or running."""

    @field_validator("subject")
    @classmethod
    def _can_cover_something(cls, subject: str) -> str:
        if subject.startswith("label:") or ("*" in subject and subject != "*"):
            raise ValueError("name one principal or role, or write * alone, with `each` for an allowance apiece")
        return subject

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.requests_per_minute or self.tasks_per_minute or self.concurrent_tasks):
            raise ValueError("give requests_per_minute, tasks_per_minute or concurrent_tasks.")
        return self
