"""The shape of `broker.yaml`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveInt, PrivateAttr, ValidationInfo, model_validator

from broker.config.base import SWITCH, Name, Secret, Section
from broker.config.data_classes import DataClassConfig
from broker.config.integrations import SLACK, ForgeConfig, SlackConfig, TriggerConfig
from broker.config.limits import BudgetConfig, CostCentre, Limits, MaxLimits, RateLimitConfig, SandboxConfig
from broker.config.models import ModelConfig, ProviderConfig
from broker.config.oidc import DevicesConfig, OidcConfig
from broker.config.operations import ClusterConfig, DatabaseUrl, RetentionConfig, TargetConfig
from broker.config.routes import ChecksConfig, ExecutorConfig, RouteConfig, ScheduleConfig
from broker.config.screen import ScreenConfig
from broker.config.tools import ConnectorConfig, InstructionsConfig
from broker.config.workspaces import CacheConfig, EnvironmentConfig, GitCredential
from broker.errors import suggest
from broker.executor import ConfigPath
from broker.util.money import Usd


class Config(Section):
    data_dir: ConfigPath = Path("../data")
    policies: ConfigPath = Path("../policies")
    public_url: str | None = Field(default=None, pattern="^https?://.*[^/]$")
    """Where other machines reach this broker, with no closing slash."""
    console_banner: str | None = None
    """A line at the top of every page of the console, such as "Staging"."""

    database: DatabaseUrl | None = None
    cluster: ClusterConfig | None = None
    retention: RetentionConfig = RetentionConfig()

    providers: dict[Name, ProviderConfig] = Field(default_factory=dict)
    models: dict[Name, ModelConfig] = Field(default_factory=dict)

    executors: dict[Name, ExecutorConfig] = Field(default_factory=dict)
    routes: list[RouteConfig] = Field(default_factory=list)
    """Without any, every executor is a candidate, in the order written."""
    checks: ChecksConfig = ChecksConfig()
    data_classes: dict[Name, DataClassConfig] = Field(default_factory=dict)
    connectors: dict[Name, ConnectorConfig] = Field(default_factory=dict)
    instructions: InstructionsConfig = InstructionsConfig()
    schedules: dict[Name, ScheduleConfig] = Field(default_factory=dict)

    budgets: dict[Name, BudgetConfig] = Field(default_factory=dict)
    tool_prices: dict[str, Usd] = Field(default_factory=dict)
    """USD for one call, by a tool's name or a pattern with `*`."""
    cost_centres: dict[str, CostCentre] = Field(default_factory=dict)
    """By team."""
    billing_account: Name = "broker"
    """What FOCUS exports call the organisation."""

    oidc: OidcConfig | None = None
    devices: DevicesConfig = DevicesConfig()
    encryption_key: Secret | None = Field(default=None, min_length=32)
    """For people's tokens at other services. Default: a file in `data_dir`, which a cluster cannot share."""
    rate_limits: dict[Name, RateLimitConfig] = Field(default_factory=dict)
    notifications: dict[Name, TargetConfig] = Field(default_factory=dict)

    limits: Limits = Limits()
    max_limits: MaxLimits = MaxLimits()
    max_running_tasks: PositiveInt = 4096
    max_queued_tasks: PositiveInt = 100_000
    drain_s: float = Field(default=20, ge=0, le=86_400)
    """How long running tasks get to finish after SIGTERM."""
    max_wait_s: float = Field(default=7 * 86_400, gt=0, le=10**9)
    """How long a task may wait for an approval, an answer or money."""
    approval_grace_s: float = Field(default=10, ge=0)
    """How long a CLI agent is kept alive for an approval, before it is stopped and its task waits."""
    session_wait_s: float = Field(default=270, ge=0, le=86_400)
    """How long a session's tool call is held for an approval. Node's HTTP client gives up after 300 seconds."""
    sandbox: SandboxConfig = SandboxConfig()
    screen: Annotated[ScreenConfig | None, SWITCH] = None
    """With this section, or `true`, tasks can have a screen."""
    environments: dict[Name, EnvironmentConfig] = Field(default_factory=dict)
    cache: CacheConfig = CacheConfig()
    git_credentials: list[GitCredential] = Field(default_factory=list)
    forges: dict[Name, ForgeConfig] = Field(default_factory=dict)
    triggers: dict[Name, TriggerConfig] = Field(default_factory=dict)
    slack: SlackConfig | None = None

    _folder: Path = PrivateAttr()
    _real_folder: Path = PrivateAttr()
    _policies_as_given: Path = PrivateAttr()
    _saved_budgets: dict[str, BudgetConfig | None] = PrivateAttr(default_factory=dict)

    @property
    def folder(self) -> Path:
        """Where the file is. Its paths are relative to this."""
        return self._folder

    @property
    def real_folder(self) -> Path:
        """Where the file's content is, if it is a link."""
        return self._real_folder

    @property
    def policies_as_given(self) -> Path:
        """With its links not followed, since one may be pointed elsewhere while the broker runs."""
        return self._policies_as_given if self._policies_as_given.exists() else self.policies

    @property
    def saved_budgets(self) -> Mapping[str, BudgetConfig | None]:
        """The names in `budgets.yaml`, each with the budget of `broker.yaml` that it replaces."""
        return self._saved_budgets

    def with_saved_budgets(self, saved: dict[str, BudgetConfig]) -> Self:
        config = self.model_copy(update={"budgets": self.budgets | saved})
        config._saved_budgets = {name: self.budgets.get(name) for name in saved}
        return config

    @property
    def url_for_agents(self) -> str | None:
        """A task's token is known only to the node that runs it."""
        return self.cluster.node_url if self.cluster else self.public_url

    @model_validator(mode="after")
    def _check_references(self, info: ValidationInfo) -> Self:
        context = info.context or {}
        self._folder = context.get("folder", Path.cwd())
        self._real_folder = context.get("real_folder", self._folder)
        self._policies_as_given = context.get("policies", self.policies)
        if self.cluster and not self.database:
            raise ValueError("cluster: nodes share their state through PostgreSQL. Set `database` too.")
        if self.cluster and not self.encryption_key and any(each.oauth for each in self.connectors.values()):
            raise ValueError("connectors: in a cluster, `oauth` needs `encryption_key`. Try `openssl rand -hex 32`.")
        for name, model in self.models.items():
            for index, deployment in enumerate(model.served_by):
                place = f"models.{name}.deployments.{index}" if model.deployments else f"models.{name}"
                require(f"{place}.provider", deployment.provider, self.providers)
        if SLACK in self.forges or SLACK in self.triggers:
            raise ValueError("/hooks/slack is for `slack`. Give that forge or trigger another name.")
        for name in self.forges.keys() & self.triggers.keys():
            raise ValueError(
                f"triggers.{name}: a forge has this name too, and both would be /hooks/{name}. Rename one."
            )
        if self.checks.grader:
            require("checks.grader", self.checks.grader, self.models)
        for index, route in enumerate(self.routes):
            for executor in route.executors:
                require(f"routes.{index}.executors", executor, self.executors)
        for limit, default in self.limits:
            if default > getattr(self.max_limits, limit):
                raise ValueError(f"limits.{limit} is above max_limits.{limit}. Lower the first or raise the second.")
        return self


def require(place: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(f"{place}: {name!r} is not defined. {suggest(name, known)}")
