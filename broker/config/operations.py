"""Running an installation: `database:`, `cluster:`, `retention:` and `notifications:`."""

import re
from typing import Annotated, Literal, Self, get_args
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from broker.config.base import Name, Secret, Section
from broker.executor import ConfigPath
from broker.util.redaction import protect

Days = Annotated[float, Field(gt=0, le=10**5)]


def _postgres_url(url: SecretStr) -> SecretStr:
    if not url.get_secret_value().startswith(("postgresql://", "postgres://")):
        raise ValueError("write it as postgresql://USER@HOST/NAME, or leave it out for SQLite")
    if password := urlsplit(url.get_secret_value()).password:
        protect(password)
        protect(unquote(password))
    return url


DatabaseUrl = Annotated[SecretStr, AfterValidator(_postgres_url)]


class StorageConfig(Section):
    """What is left out comes from the standard AWS environment."""

    url: str = Field(pattern="^s3://[^/]+")
    endpoint: str | None = Field(default=None, pattern="^https?://")
    region: str | None = None
    access_key_id: str | None = None
    secret_access_key: Secret | None = None


class TemporalTls(Section):
    ca: ConfigPath | None = None
    certificate: ConfigPath | None = None
    key: ConfigPath | None = None
    server_name: str | None = None
    """The name on Temporal's certificate, if that is not the host's."""


class ClusterConfig(Section):
    temporal: str = Field(pattern=r"^[^/]+:\d+$")
    namespace: str = "default"
    api_key: Secret | None = None
    tls: TemporalTls | None = None
    name: Name = "broker"
    """Keeps apart installations that share a Temporal namespace."""
    storage: StorageConfig | None = None
    """Without it, all nodes must share data_dir."""
    node_url: str | None = Field(default=None, pattern="^https?://.*[^/]$")
    """Where remote agents reach this very node, which alone knows the tokens of its tasks."""
    heartbeat_timeout_s: float = Field(default=8, ge=1, le=3600)

    @field_validator("storage", mode="before")
    @classmethod
    def _from_url(cls, storage: object) -> object:
        return {"url": storage} if isinstance(storage, str) else storage


class RetentionConfig(Section):
    """Counted from a task's end. What has no period is kept."""

    payload_days: Days | None = None
    workspace_days: Days | None = None


Topic = Literal["approval.requested", "budget.threshold", "executor.unhealthy", "executor.recovered", "reload.failed"]


class TargetConfig(Section):
    url: Secret
    """A secret, since whoever knows a chat tool's address can post to it."""
    format: Literal["webhook", "slack"] = "webhook"
    secret: Secret | None = None
    topics: list[Topic] = Field(default=list(get_args(Topic)), min_length=1)
    teams: list[Annotated[str, AfterValidator(lambda team: team.removeprefix("team:"))]] | None = None
    """Only approvals of these teams' tasks."""
    budget_percents: list[Annotated[int, Field(gt=0, le=100)]] = Field(default=[50, 80, 95], min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch(r"https?://[^\s/]+\S*", self.url.get_secret_value()):
            raise ValueError("url must be a whole http:// or https:// address.")
        if self.format == "webhook" or self.secret:
            secret = self.secret.get_secret_value() if self.secret else ""
            if not re.fullmatch(r"(whsec_)?([A-Za-z0-9+/]{4}){8,}([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?", secret):
                raise ValueError("secret signs each message. Make one with: echo whsec_$(openssl rand -base64 32)")
        return self
