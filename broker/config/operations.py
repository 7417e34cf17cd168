"""Running an installation: `database:`, `cluster:`, `retention:` and `notifications:`."""

import re
from decimal import Decimal
from typing import Annotated, Literal, Self, get_args
from urllib.parse import unquote, urlsplit
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from broker.config.base import Name, Secret, Section
from broker.executor import ConfigPath
from broker.util.money import Usd
from broker.util.redaction import protect

UNSET_URL = "https://unset.invalid"
"""Stands in for a target's address in a command that runs without the secrets."""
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


UsualTopic = Literal[
    "approval.requested",
    "screen.wanted",
    "budget.threshold",
    "budget.requested",
    "executor.unhealthy",
    "executor.recovered",
    "reload.failed",
]
Topic = Literal[UsualTopic, "spend.digest", "spend.jump"]
"""The last two show what teams have spent, so a target gets them only if it names them."""
MailAddress = Annotated[str, Field(pattern=r"^[\w.+'-]+@[\w.-]+$")]


class TargetConfig(Section):
    url: Secret
    """A secret, since whoever knows a chat tool's address can post to it."""
    format: Literal["webhook", "slack", "email"] = "webhook"
    secret: Secret | None = None
    sender: MailAddress | None = Field(default=None, alias="from")
    to: list[MailAddress] = Field(default_factory=list, max_length=50)
    topics: list[Topic] = Field(default=list(get_args(UsualTopic)), min_length=1)
    teams: list[Annotated[str, AfterValidator(lambda team: team.removeprefix("team:"))]] | None = None
    """Only these teams' approvals, screens and requests for money, and only their spend in digests and jumps."""
    budget_percents: list[Annotated[int, Field(gt=0, le=100)]] = Field(default=[50, 80, 95], min_length=1)
    timezone: ZoneInfo = ZoneInfo("UTC")
    """Of a digest's week and a jump's day."""
    jump_factor: float = Field(default=3, gt=1, le=1000)
    jump_min_usd: Usd = Field(default=Decimal(10), gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.format == "email" and self.url.get_secret_value() == UNSET_URL:
            return self
        if self.format == "email":
            if not re.fullmatch(
                r"smtps?://([^\s/@]+@)?([\w.-]+|\[[\w:]+\])(:[1-6]?\d{1,4})?/?", self.url.get_secret_value()
            ):
                raise ValueError("url names the mail server, as smtp://USER:PASSWORD@HOST:587 or smtps://HOST.")
            if not (self.sender and self.to):
                raise ValueError("an email target needs `from` and `to`.")
        elif not re.fullmatch(r"https?://[^\s/]+\S*", self.url.get_secret_value()):
            raise ValueError("url must be a whole http:// or https:// address. For mail, add `format: email`.")
        elif self.sender or self.to:
            raise ValueError("`from` and `to` are only for `format: email`.")
        if self.format == "webhook" or self.secret:
            secret = self.secret.get_secret_value() if self.secret else ""
            if not re.fullmatch(r"(whsec_)?([A-Za-z0-9+/]{4}){8,}([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?", secret):
                raise ValueError("secret signs each message. Make one with: echo whsec_$(openssl rand -base64 32)")
        return self
