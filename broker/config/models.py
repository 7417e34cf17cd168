"""`providers:` and `models:`."""

import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SecretStr, model_validator

from broker.config.base import Name, Secret, Section
from broker.executor import Api, Json
from broker.util.money import Usd
from broker.util.redaction import protect

Factor = Annotated[Decimal, Field(gt=0, le=1000)]
SECRET_NAME = re.compile(r"key|token|secret|auth(?!ority)|passw|sig|cookie|credential|^code$", re.IGNORECASE)


def _as_text(value: object) -> object:
    """YAML reads `api-version: 2024-10-21` as a date."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, date | int) else value


def _web_address(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]+\S*", url):
        raise ValueError("give a whole address that begins with https:// or http://, and has no spaces")
    return url


def _protected_by_name(values: dict[str, SecretStr]) -> dict[str, SecretStr]:
    """To mask a version or a tenant's name would garble ordinary text."""
    for name, value in values.items():
        if not value.get_secret_value().isprintable():
            raise ValueError(f"{name} has a line break or another control character. Remove it.")
        if SECRET_NAME.search(name):
            protect(value.get_secret_value())
    return values


NamedValues = Annotated[
    dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.$-]+$")], Annotated[SecretStr, BeforeValidator(_as_text)]],
    AfterValidator(_protected_by_name),
]


class ProviderConfig(Section):
    api: Annotated[list[Api], BeforeValidator(lambda api: [api] if isinstance(api, str) else api), Field(min_length=1)]
    cloud: Name | None = None
    """The provider plugin that reaches it: bedrock, vertex, azure, or one that is installed."""
    base_url: Annotated[str, AfterValidator(_web_address)] | None = None
    """Bedrock and Vertex have a default, from `region`."""
    region: str | None = Field(default=None, pattern=r"^[a-z0-9-]+$")
    project: Annotated[str | None, BeforeValidator(_as_text)] = Field(default=None, pattern=r"^[a-z0-9][a-z0-9_.:-]*$")
    api_key: Secret | None = None
    credentials: NamedValues = Field(default_factory=dict)
    """For a cloud. With neither these nor a key, its library finds the workload's own."""
    headers: NamedValues = Field(default_factory=dict)
    query: NamedValues = Field(default_factory=dict)
    options: Json = Field(default_factory=dict)
    """A plugin's own settings."""
    price_factor: Factor = Decimal(1)
    """Multiplies list prices, for a discount or an uplift that the address does not show."""
    timeout_s: float = Field(default=600, gt=0)
    """The longest that one call may take."""
    output_cap_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    """Which field limits output in the chat format. Default: the second at OpenAI and Azure, else the first."""
    retries: int = Field(default=2, ge=0, le=10)
    """How often a call is tried again when the provider is busy or down."""
    max_retry_wait_s: float = Field(default=30, ge=0)
    """A provider that asks for a longer wait is not tried again."""
    owners: dict[str, str] = Field(default_factory=dict)
    """For files and other things put at the provider directly: the principal or role that may use each id."""


class TokenPrices(Section):
    """USD per million tokens. Other input and output cost the same as plain text unless they are given."""

    input: Usd
    output: Usd
    cache_read: Usd | None = None
    cache_write: Usd | None = None
    cache_write_1h: Usd | None = None
    input_audio: Usd | None = None
    output_audio: Usd | None = None
    output_image: Usd | None = None


class LongContext(Section):
    above_tokens: PositiveInt
    input_factor: Factor
    output_factor: Factor


class PriceConfig(TokenPrices):
    """What is not given here is in the same proportion as in the model's list price, if it has one."""

    tier_factors: dict[Name, Factor] = Field(default_factory=dict)
    """By service tier or speed, such as `priority: 2`."""
    long_context: LongContext | None = None


class DeploymentConfig(Section):
    """One place where a model is served. What it leaves out is the model's."""

    provider: Name
    name: str | None = None
    weight: float = Field(default=1, ge=0, le=1_000_000)
    """Its share of the conversations. With 0 it serves only when no other can."""
    price: PriceConfig | None = None
    priced_as: str | None = None
    context_tokens: PositiveInt | None = None


class ModelConfig(Section):
    provider: Name | None = None
    deployments: list[DeploymentConfig] = Field(default_factory=list, max_length=100)
    """In place of `provider`, for a model that several serve."""
    aliases: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Other names that callers may ask for, in which `*` stands for anything."""
    name: str | None = None
    """What the provider calls it. Default: its name here."""
    price: PriceConfig | None = None
    priced_as: str | None = None
    """The name to look up in the price list, where `name` is an Azure deployment's or an ARN."""
    context_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    """The cap on every call. Default: the caller's own, or 16,000 if it names none."""
    max_image_tokens: PositiveInt | None = None
    """The most that one image counts for. Default: what is usual for the format."""
    fallbacks: list[Name] = Field(default_factory=list)
    """Models to try, in order, when this one's provider stays busy or down."""
    tool_prices: dict[Name, Usd] = Field(default_factory=dict)
    """USD for one use of a tool that the provider runs. Default: the list price, where there is one."""
    max_tool_uses: int = Field(default=5, ge=1, le=1000)
    """How often the provider may run such a tool in one call."""

    @model_validator(mode="after")
    def _check_served(self) -> Self:
        if bool(self.provider) == bool(self.deployments):
            raise ValueError("give either `provider` or `deployments`.")
        return self

    @property
    def served_by(self) -> list[DeploymentConfig]:
        """Its deployments, whichever way the config gives them."""
        return [DeploymentConfig(provider=self.provider)] if self.provider else self.deployments
