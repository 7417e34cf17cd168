"""`environments:`, `cache:` and `git_credentials:`."""

from typing import Annotated, Literal

from pydantic import Field

from broker.config.base import Secret, Section
from broker.executor import ConfigPath

ImageName = Annotated[str, Field(pattern=r"^\w[\w./:@-]*$")]


class EnvironmentConfig(Section):
    image: ImageName | None = None
    """Its processes run in a container of this image."""
    mounts: list[ConfigPath] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    setup: str | None = None
    """A bash command, run once in the new workspace. What it leaves there is part of how the workspace started."""
    network: Literal["always", "setup", "never"] = "always"
    """When processes may reach the hosts that `connect` rules allow."""
    cache_key: list[str] = Field(default_factory=list)
    """The files on which the result of `setup` depends. Default: all."""
    from_repository: bool = False
    """A repository's own setup and checks count too."""


class CacheConfig(Section):
    max_mb: int = Field(default=10_240, ge=0)
    """For clones and prepared environments, on each node. 0 turns the cache off."""
    max_days: float = Field(default=7, gt=0)


class GitCredential(Section):
    url: str = Field(pattern="^https?://[^/]+")
    """It is used for repositories at or under this URL."""
    subjects: list[str] = Field(alias="for", min_length=1)
    """The principals and roles whose tasks may use it, or `*`."""
    username: str = "x-access-token"
    token: Secret

    def covers(self, url: str) -> bool:
        base = self.url.rstrip("/")
        return url in (base, f"{base}.git") or url.startswith(f"{base}/")
