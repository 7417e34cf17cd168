"""`providers:` and `models:`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from broker.config.base import Name, Secret, Section
from broker.executor import Api
from broker.money import Usd


class ProviderConfig(Section):
    api: Annotated[list[Api], BeforeValidator(lambda api: [api] if isinstance(api, str) else api), Field(min_length=1)]
    base_url: str = Field(pattern=r"^https?://[^\s/]+\S*$")
    api_key: Secret | None = None
    timeout_s: float = Field(default=600, gt=0)
    """The longest that one call may take."""
    output_cap_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    """Which field limits output in the chat format. Default: the second at OpenAI and Azure, else the first."""


class PriceConfig(Section):
    """USD per million tokens. Cached input costs the same as plain input unless it is given."""

    input: Usd
    output: Usd
    cache_read: Usd | None = None
    cache_write: Usd | None = None
    cache_write_1h: Usd | None = None


class ModelConfig(Section):
    provider: Name
    name: str | None = None
    """What the provider calls it. Default: its name here."""
    price: PriceConfig | None = None
    context_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt = 16_000
