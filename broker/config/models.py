"""`providers:` and `models:`."""

from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from broker.config.base import Name, Secret, Section
from broker.executor import Api
from broker.util.money import Usd

Factor = Annotated[Decimal, Field(gt=0, le=1000)]


class ProviderConfig(Section):
    api: Annotated[list[Api], BeforeValidator(lambda api: [api] if isinstance(api, str) else api), Field(min_length=1)]
    base_url: str = Field(pattern=r"^https?://[^\s/]+\S*$")
    api_key: Secret | None = None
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


class ModelConfig(Section):
    provider: Name
    name: str | None = None
    """What the provider calls it. Default: its name here."""
    price: PriceConfig | None = None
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
