"""`connectors:` and `instructions:`."""

from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from broker.config.base import SWITCH, Name, Secret, Section
from broker.config.oidc import is_secure


class ConnectorOAuthConfig(Section):
    client_id: str | None = None
    """Default: the broker registers itself."""
    client_secret: Secret | None = None
    scopes: list[str] = Field(default_factory=list)
    """Default: those that the server asks for."""


class ConnectorConfig(Section):
    """An MCP server. The lists of tools take its own names, with `*` as a wildcard."""

    command: list[str] | None = Field(default=None, min_length=1)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    url: str | None = Field(default=None, pattern="^https?://")
    headers: dict[str, SecretStr] = Field(default_factory=dict)
    oauth: Annotated[ConnectorOAuthConfig | None, SWITCH] = None
    """Each person connects their own account."""
    category: Name | None = None
    data: list[Name] = Field(default_factory=list)
    """The data classes that a task has touched once it has used this connector."""
    tools: list[str] = ["*"]  # noqa: RUF012
    """Only these join the catalogue."""
    reads: list[str] = Field(default_factory=list)
    """These change nothing. What a server says of itself is not believed."""
    idempotent: list[str] = Field(default_factory=list)
    irreversible: list[str] = Field(default_factory=list)
    polling: list[str] = Field(default_factory=list)
    timeout_s: float = Field(default=120, gt=0)
    per_task: bool = False
    """Each task gets a process of its own, in an empty folder. `{proxy}` in its command obeys the task's `connect`."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise ValueError("give either `url` or `command`")
        if self.oauth and not is_secure(self.url or ""):
            raise ValueError("`oauth` needs an https:// `url`. Plain http:// is only for loopback")
        if self.oauth and (self.per_task or "authorization" in map(str.lower, self.headers)):
            raise ValueError("`oauth` goes with neither `per_task` nor an Authorization header. Remove one")
        return self


class InstructionsConfig(Section):
    system: str = ""
    """For every task."""
    teams: dict[str, str] = Field(default_factory=dict)
