"""`limits:`, `max_limits:` and `sandbox:`."""

from decimal import Decimal

from pydantic import Field, PositiveInt

from broker.config.base import Section
from broker.executor import ConfigPath
from broker.money import Usd


class Limits(Section):
    max_cost_usd: Usd = Decimal(1)
    max_steps: int = Field(default=50, gt=0, le=10**6)
    timeout_s: float = Field(default=900, gt=0, le=10**7)


class MaxLimits(Limits):
    max_cost_usd: Usd = Decimal(100)
    max_steps: int = Field(default=1000, gt=0, le=10**6)
    timeout_s: float = Field(default=86_400, gt=0, le=10**7)


class SandboxConfig(Section):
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
