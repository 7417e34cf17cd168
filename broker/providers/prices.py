"""What tokens cost. Rates are nano-dollars for a million tokens."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, lru_cache
from math import ceil
from typing import TYPE_CHECKING

from msgspec import Struct, field

from broker.config.models import PriceConfig, TokenPrices
from broker.util import clock
from broker.util.money import MILLION, to_nano, to_usd

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

MINUTE_MS = 60_000
LISTED_TOOLS = {"web_search": "web_searches_kcount", "file_search": "storage_searches_kcount"}
MAKERS = ("openai", "anthropic", "google")
# These cost no more than a request that names no tier.
PLAIN_TIERS = ("auto", "default", "standard", "on_demand", "unspecified", "flex")
# What the list leaves out, from the vendors' own price pages.
GEMINI_TIERS = {"flex": Fraction(1, 2), "priority": Fraction(9, 5)}
REGIONAL_FACTOR = Fraction(11, 10)
_OPENAI_REGION = re.compile(r"https://\w+\.api\.openai\.com(/|$)")
_HAS_REGIONAL_PRICE = re.compile(r"gpt-(5\.[4-9]|[6-9])")
_SNAPSHOT_DATE = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d)$")
REGION = "inference_geo"

Tier = Mapping[str, str]
"""What changes the rate of one call, such as `{"service_tier": "priority"}`."""
TierItems = tuple[tuple[str, str], ...]


class Usage(Struct):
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
    model: str = ""
    """The model that answered in place of the one asked for, where the usage names it."""
    cost: int | None = None
    """The whole charge, where the provider reports it."""

    @property
    def all_input(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h + self.input_audio

    @property
    def all_output(self) -> int:
        return self.output + self.output_audio + self.output_image


@dataclass(frozen=True)
class Rates:
    """What each kind of token costs in one call."""

    input: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    input_audio: int
    output: int
    output_audio: int
    output_image: int

    @classmethod
    def of(cls, price: TokenPrices) -> "Rates":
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
        return (total + MILLION - 1) // MILLION

    def times(self, input: Fraction, output: Fraction) -> "Rates":
        factors = {bucket: output if bucket.startswith("output") else input for bucket in self.__dataclass_fields__}
        return Rates(**{bucket: ceil(getattr(self, bucket) * factor) for bucket, factor in factors.items()})

    @cached_property
    def in_usd(self) -> dict[str, str]:
        """Leaves out audio and images where they cost the same as text."""
        plain = {"input_audio": self.input, "output_audio": self.output, "output_image": self.output}
        rates = {bucket: getattr(self, bucket) for bucket in self.__dataclass_fields__}
        return {bucket: to_usd(rate) for bucket, rate in rates.items() if plain.get(bucket) != rate}


Steps = list[tuple[int, Rates]]
"""The rates above each size of input at which one of them changes, largest first."""


class Price(ABC):
    """Rates can depend on the time, the size of the input and the service tier."""

    def __init__(self) -> None:
        self.steps = lru_cache(32)(self._in_region)

    def rates(self, input_tokens: int, tier: Tier) -> Rates:
        return _at(self.steps(clock.now_ms() // MINUTE_MS, tuple(tier.items())), input_tokens)

    def _in_region(self, minute: int, tier: TierItems) -> Steps:
        """Anthropic asks more, on top of any tier, for inference that is kept to one region."""
        steps = self._look_up(minute, tuple(item for item in tier if item[0] != REGION))
        factor = REGIONAL_FACTOR if REGION in dict(tier) else None
        return [(start, rates.times(factor, factor)) for start, rates in steps] if factor else steps

    @abstractmethod
    def covers(self, tier: str) -> bool:
        """Whether the rates of this service tier or speed are known."""

    @abstractmethod
    def tool(self, name: str) -> int | None:
        """For one use."""

    @abstractmethod
    def _look_up(self, minute: int, tier: TierItems) -> Steps: ...


def _at(steps: Steps, input_tokens: int) -> Rates:
    for start, rates in steps:
        if input_tokens > start:
            return rates
    return steps[-1][1]


class ListPrice(Price):
    """From genai-prices."""

    def __init__(self, listing: "ModelInfo", factor: Fraction = Fraction(1)) -> None:
        super().__init__()
        self.listing, self._factor = listing, factor

    def times(self, factor: Fraction) -> "ListPrice":
        return ListPrice(self.listing, self._factor * factor)

    def covers(self, tier: str) -> bool:
        return tier in PLAIN_TIERS or self._lists(tier) or self._unlisted_factor(tier) is not None

    def _lists(self, tier: str) -> bool:
        return any(tier in variant.when.values() for variant in self.listing.price_variants or ())

    def _unlisted_factor(self, tier: str) -> Fraction | None:
        return GEMINI_TIERS.get(tier) if self.listing.id.startswith("gemini") and not self._lists(tier) else None

    def tool(self, name: str) -> int | None:
        listed = vars(self.listing.get_prices(clock.to_datetime(clock.now_ms()))).get(LISTED_TOOLS.get(name, ""))
        return to_nano(listed / 1000) if isinstance(listed, Decimal) else None

    def _look_up(self, minute: int, tier: TierItems) -> Steps:
        price = vars(self.listing.get_prices(clock.to_datetime(minute * MINUTE_MS), dict(tier)))
        listed = {bucket: price.get(f"{bucket}_mtok") for bucket in TokenPrices.model_fields}

        def above(start: int) -> Rates:
            usd = {
                bucket: next((t.price for t in value.tiers[::-1] if t.start <= start), value.base)
                if value is not None and not isinstance(value, Decimal)
                else value
                for bucket, value in listed.items()
            }
            prices = TokenPrices.model_validate(usd | {"output": usd["output"] or 0})
            rates = Rates.of(prices).times(self._factor, self._factor)
            if prices.cache_write and not prices.cache_write_1h:
                # Writing for long costs twice a short write at OpenAI, and twice plain input at Anthropic.
                half = rates.cache_write if self.listing.id.startswith("gpt") else rates.input
                rates = replace(rates, cache_write_1h=max(2 * half, rates.cache_write))
            if factor := self._unlisted_factor(dict(tier).get("service_tier", "")):
                # Most Gemini models give no discount on what is read from the cache.
                return replace(
                    rates.times(factor, factor), cache_read=ceil(rates.cache_read * max(factor, Fraction(1)))
                )
            return rates

        starts = {-1, *(step.start for value in listed.values() for step in getattr(value, "tiers", ()))}
        return [(start, above(start)) for start in sorted(starts, reverse=True)]


class ConfiguredPrice(Price):
    """The config's rates, times a factor for the tier and one for the size. The list has those that it leaves out."""

    def __init__(self, price: PriceConfig, listed: ListPrice | None) -> None:
        super().__init__()
        self._price, self._listed = price, listed

    def covers(self, tier: str) -> bool:
        is_free = not (self._price.input or self._price.output)
        is_listed = self._listed.covers(tier) if self._listed else tier in PLAIN_TIERS
        return is_free or is_listed or tier in self._price.tier_factors

    def tool(self, name: str) -> int | None:
        return self._listed.tool(name) if self._listed else None

    def _look_up(self, minute: int, tier: TierItems) -> Steps:
        rates, long = Rates.of(self._price), self._price.long_context
        usual = self._listed.steps(minute, ()) if self._listed else [(-1, rates)]
        if given := [Fraction(self._price.tier_factors[name]) for _, name in tier if name in self._price.tier_factors]:
            rates = rates.times(given[0], given[0])
        elif self._listed:
            rates = rates.times(*_factors(_at(self._listed.steps(minute, tier), 0), _at(usual, 0)))
        if long:
            dearer = rates.times(Fraction(long.input_factor), Fraction(long.output_factor))
            return [(long.above_tokens, dearer), (-1, rates)]
        return [(start, rates.times(*_factors(step, _at(usual, 0)))) for start, step in usual]


def _factors(rates: Rates, usual: Rates) -> tuple[Fraction, Fraction]:
    input = Fraction(rates.input, usual.input) if usual.input else Fraction(1)
    return input, Fraction(rates.output, usual.output) if usual.output else Fraction(1)


def regional_factor(listing: "ModelInfo", base_url: str) -> Fraction:
    """OpenAI asks more for its newer models at its regional addresses."""
    return REGIONAL_FACTOR if _OPENAI_REGION.match(base_url) and _HAS_REGIONAL_PRICE.match(listing.id) else Fraction(1)


def without_date(name: str) -> str:
    return _SNAPSHOT_DATE.sub("", name)


def find_listing(name: str, base_url: str) -> "ModelInfo | None":
    """Matches whole names only. The library's own matching would price `claude-sonnet-4-5-mytune` as Sonnet."""
    from genai_prices.data_snapshot import get_snapshot

    providers = get_snapshot().providers
    sellers = [provider for provider in providers if re.match(provider.api_pattern, base_url)]
    # A cloud that resells a model at its maker's price lists it only there.
    resold = [id for seller in sellers for id in seller.fallback_model_providers or ()]
    sellers += [provider for provider in providers if provider.id in resold]
    names = (name, without_date(name))
    for provider in sellers or [provider for provider in providers if provider.id in MAKERS]:
        for listing in provider.models:
            aliases = [getattr(clause, "equals", None) for clause in getattr(listing.match, "or_", [listing.match])]
            if listing.is_match(name) and (listing.id in names or name in aliases) and _is_by_token(listing):
                return listing
    return None


def listings_of(seller: str) -> Iterator["ModelInfo"]:
    from genai_prices.data_snapshot import get_snapshot

    for provider in get_snapshot().providers:
        if provider.id == seller:
            yield from filter(_is_by_token, provider.models)


def _is_by_token(listing: "ModelInfo") -> bool:
    listed = vars(listing.get_prices(clock.to_datetime(clock.now_ms())))
    return listed.get("input_mtok") is not None and (listed.get("output_mtok") is not None or "embed" in listing.id)
