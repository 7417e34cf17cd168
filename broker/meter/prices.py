"""What tokens cost. Rates are nano-dollars for a million tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from broker import clock
from broker.config.models import PriceConfig
from broker.money import to_nano, to_usd

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

MILLION = 10**6
MAKERS = ("openai", "anthropic", "google")
_SNAPSHOT_DATE = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d)$")

Tier = Mapping[str, str]
"""What changes the rate of one call, such as `{"service_tier": "priority"}`."""


@dataclass(slots=True)
class Usage:
    """Each token is in exactly one bucket, except that `reasoning` is a part of `output`."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    output: int = 0
    reasoning: int = 0

    @property
    def all_input(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h


@dataclass(frozen=True)
class Rates:
    input: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    output: int

    @classmethod
    def of(cls, price: PriceConfig) -> "Rates":
        def rate(*choices: Decimal | None) -> int:
            return to_nano(next(usd for usd in (*choices, price.input) if usd is not None))

        writes = rate(price.cache_write), rate(price.cache_write_1h, price.cache_write)
        return cls(rate(), rate(price.cache_read), *writes, rate(price.output))

    def cost(self, usage: Usage) -> int:
        total = (
            usage.input * self.input
            + usage.cache_read * self.cache_read
            + usage.cache_write * self.cache_write
            + usage.cache_write_1h * self.cache_write_1h
            + usage.output * self.output
        )
        return -(-total // MILLION)

    @cached_property
    def in_usd(self) -> dict[str, str]:
        return {bucket: to_usd(getattr(self, bucket)) for bucket in self.__dataclass_fields__}


class Price(Protocol):
    def rates(self, input_tokens: int, tier: Tier) -> Rates: ...


class FixedPrice:
    def __init__(self, price: PriceConfig) -> None:
        self._rates = Rates.of(price)

    def rates(self, input_tokens: int, tier: Tier) -> Rates:
        return self._rates


class ListPrice:
    """A price from genai-prices, which can depend on the date, the size of the input and the service tier."""

    def __init__(self, listing: "ModelInfo") -> None:
        self.listing = listing

    def rates(self, input_tokens: int, tier: Tier) -> Rates:
        price = self.listing.get_prices(clock.to_datetime(clock.now_ms()), dict(tier))

        def usd(bucket: str) -> Decimal | None:
            listed = vars(price).get(f"{bucket}_mtok")
            if listed is None or isinstance(listed, Decimal):
                return listed
            reached: Decimal = next((t.price for t in listed.tiers[::-1] if input_tokens > t.start), listed.base)
            return reached

        return Rates.of(PriceConfig.model_validate({bucket: usd(bucket) for bucket in PriceConfig.model_fields}))


def find_listing(name: str, base_url: str) -> "ModelInfo | None":
    """Matches whole names only. The library's own matching would price `claude-sonnet-4-5-mytune` as Sonnet."""
    from genai_prices.data_snapshot import get_snapshot

    providers = get_snapshot().providers
    sellers = [provider for provider in providers if re.match(provider.api_pattern, base_url)]
    names = (name, _SNAPSHOT_DATE.sub("", name))
    now = clock.to_datetime(clock.now_ms())
    for provider in sellers or [provider for provider in providers if provider.id in MAKERS]:
        for listing in provider.models:
            aliases = [getattr(clause, "equals", None) for clause in getattr(listing.match, "or_", [listing.match])]
            if listing.is_match(name) and (listing.id in names or name in aliases):
                listed = vars(listing.get_prices(now))
                if listed.get("input_mtok") is not None and listed.get("output_mtok") is not None:
                    return listing
    return None
