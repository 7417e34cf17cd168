"""The configured models. A deployment is a model's name at one endpoint, with its price."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from broker.config import Config
from broker.config.models import ModelConfig, ProviderConfig
from broker.errors import BrokerError, SetupError, suggest
from broker.executor import Json, ModelInfo
from broker.providers.endpoints import Endpoint
from broker.providers.endpoints.direct import DirectEndpoint
from broker.providers.prices import ConfiguredPrice, ListPrice, Price, Usage, find_listing, regional_factor
from broker.util.money import to_nano

DEFAULT_CONTEXT_TOKENS = 1_000_000
# A token is at least a byte. This covers what providers add themselves, such as a preamble about tools.
ADDED_INPUT_TOKENS = 600
MIN_USEFUL_CAP = 256
USUAL_CAP = 16_000
# Models that search the web unasked, and bill what they read as input.
SEARCHING_MODEL = re.compile(r"(^|/)(compound|sonar)|-search-(preview|api)|:online$")


@dataclass(frozen=True, slots=True)
class Deployment:
    """Where a model is served, under what name, and for how much."""

    info: ModelInfo
    config: ModelConfig
    provider_name: str
    provider: ProviderConfig
    endpoint: Endpoint
    price: Price
    searches_unasked: bool = False

    @property
    def facts(self) -> Json:
        """What a policy condition sees as `model`."""
        return {"name": self.info.name, "provider": self.provider_name}

    @property
    def min_cost(self) -> int:
        """About the smallest hold that a call could need."""
        output = min(MIN_USEFUL_CAP, self.info.max_output_tokens)
        return self.price.rates(0, {}).cost(Usage(input=ADDED_INPUT_TOKENS, output=output))

    def tool_price(self, tool: str) -> int | None:
        """For one use of a tool that the provider runs."""
        given = self.config.tool_prices.get(tool)
        return self.price.tool(tool) if given is None else to_nano(given)


class Models(dict[str, Deployment]):
    """Each configured model's deployment, by the name that callers and policy use."""

    def find(self, name: object, default: str | None = None) -> Deployment:
        """By its name here, or else by the provider's name for it."""
        if isinstance(name, str) and name in self:
            return self[name]
        usual = self.get(default or "")
        candidates = [usual, *self.values()] if usual else self.values()
        if model := next((model for model in candidates if model.info.provider_name == name), usual):
            return model
        raise BrokerError(404, "model_not_found", f"There is no model {name!r}. {suggest(str(name), self)}")


def load_models(config: Config) -> Models:
    endpoints = {name: DirectEndpoint(provider) for name, provider in config.providers.items()}
    models = Models()
    for name, entry in config.models.items():
        provider, provider_name = config.providers[entry.provider], entry.name or name
        listing = find_listing(provider_name, provider.base_url)
        listed = ListPrice(listing, regional_factor(listing, provider.base_url)) if listing else None
        price = ConfiguredPrice(entry.price, listed) if entry.price else listed
        if price is None:
            raise SetupError(
                f"models.{name}.price: no price is known for {provider_name!r}. Give one in USD per million tokens, "
                "such as {input: 0.25, output: 2}, or zeros for a free model."
            )
        context_tokens = entry.context_tokens or (listing and listing.context_window) or DEFAULT_CONTEXT_TOKENS
        info = ModelInfo(name, provider_name, provider.api, context_tokens, entry.max_output_tokens or USUAL_CAP)
        searches = bool(SEARCHING_MODEL.search(provider_name))
        models[name] = Deployment(info, entry, entry.provider, provider, endpoints[entry.provider], price, searches)
    for model in models.values():
        _check_fallbacks(model, models)
    return models


def _check_fallbacks(model: Deployment, models: Mapping[str, Deployment]) -> None:
    place = f"models.{model.info.name}.fallbacks"
    for name in model.config.fallbacks:
        if name not in models:
            raise SetupError(f"{place}: {name!r} is not defined. {suggest(name, models)}")
