"""What tokens cost. Rates are nano-dollars for a million tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Protocol

from broker import clock
from broker.config.models import PriceConfig
from broker.money import to_nano, to_usd

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

MILLION = 10**6
MINUTE_MS = 60_000
LISTED_TOOLS = {"web_search": "web_searches_kcount", "file_search": "storage_searches_kcount"}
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
    input_audio: int = 0
    output: int = 0
    output_audio: int = 0
    output_image: int = 0
    reasoning: int = 0
    tool_uses: Mapping[str, int] = field(default_factory=dict)
    """Of tools that the provider runs."""
    side_passes: list[tuple[str, "Usage"]] = field(default_factory=list)
    """Work outside the counts above, such as compaction, each with the model that did it, if that was another."""

    @property
    def all_input(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h + self.input_audio

    @property
    def all_output(self) -> int:
        return self.output + self.output_audio + self.output_image


@dataclass(frozen=True)
class Rates:
    input: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    input_audio: int
    output: int
    output_audio: int
    output_image: int

    @classmethod
    def of(cls, price: PriceConfig) -> "Rates":
        def rate(*choices: Decimal | None) -> int:
            return to_nano(next(usd for usd in (*choices, price.input) if usd is not None))

        writes = rate(price.cache_write), rate(price.cache_write_1h, price.cache_write)
        outputs = rate(price.output), rate(price.output_audio, price.output), rate(price.output_image, price.output)
        return cls(rate(), rate(price.cache_read), *writes, rate(price.input_audio), *outputs)

    def cost(self, usage: Usage) -> int:
        total = (
            usage.input * self.input
            + usage.cache_read * self.cache_read
            + usage.cache_write * self.cache_write
            + usage.cache_write_1h * self.cache_write_1h
            + usage.input_audio * self.input_audio
            + usage.output * self.output
            + usage.output_audio * self.output_audio
            + usage.output_image * self.output_image
        )
        return -(-total // MILLION)

    @cached_property
    def in_usd(self) -> dict[str, str]:
        """Leaves out audio and images where they cost the same as text."""
        plain = {"input_audio": self.input, "output_audio": self.output, "output_image": self.output}
        rates = {bucket: getattr(self, bucket) for bucket in self.__dataclass_fields__}
        return {bucket: to_usd(rate) for bucket, rate in rates.items() if plain.get(bucket) != rate}


class Price(Protocol):
    def rates(self, input_tokens: int, tier: Tier) -> Rates: ...

    def tool(self, name: str) -> int | None:
        """For one use."""


class FixedPrice:
    def __init__(self, price: PriceConfig) -> None:
        self._rates = Rates.of(price)

    def rates(self, input_tokens: int, tier: Tier) -> Rates:
        return self._rates

    def tool(self, name: str) -> int | None:
        return None


class ListPrice:
    """A price from genai-prices, which can depend on the time, the size of the input and the service tier."""

    def __init__(self, listing: "ModelInfo") -> None:
        self.listing = listing
        self._steps = lru_cache(32)(self._look_up)

    def rates(self, input_tokens: int, tier: Tier) -> Rates:
        steps = self._steps(clock.now_ms() // MINUTE_MS, tuple(tier.items()))
        return next(rates for start, rates in steps if input_tokens > start)

    def tool(self, name: str) -> int | None:
        listed = vars(self.listing.get_prices(clock.to_datetime(clock.now_ms()))).get(LISTED_TOOLS.get(name, ""))
        return to_nano(listed / 1000) if isinstance(listed, Decimal) else None

    def _look_up(self, minute: int, tier: tuple[tuple[str, str], ...]) -> list[tuple[int, Rates]]:
        """The rates above each size of input at which one of them changes, largest first."""
        price = vars(self.listing.get_prices(clock.to_datetime(minute * MINUTE_MS), dict(tier)))
        listed = {bucket: price.get(f"{bucket}_mtok") for bucket in PriceConfig.model_fields}

        def above(start: int) -> Rates:
            usd = {
                bucket: next((t.price for t in value.tiers[::-1] if t.start <= start), value.base)
                if value is not None and not isinstance(value, Decimal)
                else value
                for bucket, value in listed.items()
            }
            return Rates.of(PriceConfig.model_validate(usd))

        starts = {-1, *(step.start for value in listed.values() for step in getattr(value, "tiers", ()))}
        return [(start, above(start)) for start in sorted(starts, reverse=True)]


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
