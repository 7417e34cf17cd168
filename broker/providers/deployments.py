"""The configured models. A deployment is a model's name at one endpoint, with its price."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from fractions import Fraction

from broker.config import Config
from broker.config.models import DeploymentConfig, ModelConfig, ProviderConfig
from broker.errors import BrokerError, SetupError, suggest
from broker.executor import Json, ModelInfo
from broker.providers.endpoints import Endpoint, load_endpoint
from broker.providers.prices import ConfiguredPrice, Price, Usage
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
    weight: float = 1

    @property
    def id(self) -> str:
        """Models that share a deployment share its quota and its cache."""
        return f"{self.provider_name}/{self.info.provider_name}"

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
    """The configured models, by the names that callers and policy use. Each is described by its first deployment."""

    def __init__(self, deployments: Mapping[str, Sequence[Deployment]], endpoints: Mapping[str, Endpoint]) -> None:
        super().__init__({name: _description(served) for name, served in deployments.items()})
        self.deployments, self.endpoints = deployments, endpoints
        aliases = [(alias, model) for model in self.values() for alias in model.config.aliases]
        # The most specific goes first.
        self._aliases = sorted(aliases, key=lambda pair: ("*" in pair[0], -len(pair[0])))

    def all_deployments(self) -> Iterator[Deployment]:
        return (deployment for served in self.deployments.values() for deployment in served)

    def find(self, name: object, default: str | None = None) -> Deployment:
        """By its name here, or a provider's name for it. Any other name means the default, or else is an alias."""
        if isinstance(name, str) and name in self:
            return self[name]
        for deployment in (*self.deployments.get(default or "", ()), *self.all_deployments()) if name else ():
            if deployment.info.provider_name == name:
                return self[deployment.info.name]
        if default and default in self:
            return self[default]
        for alias, model in self._aliases:
            if isinstance(name, str) and fnmatchcase(name, alias):
                return model
        raise BrokerError(404, "model_not_found", f"There is no model {name!r}. {suggest(str(name), self)}")


def _description(deployments: Sequence[Deployment]) -> Deployment:
    """An agent has to keep to a context that each of them can take."""
    context_tokens = min(deployment.info.context_tokens for deployment in deployments)
    return replace(deployments[0], info=replace(deployments[0].info, context_tokens=context_tokens))


def load_models(config: Config) -> Models:
    endpoints = {name: load_endpoint(name, provider) for name, provider in config.providers.items()}
    models = Models(
        {
            name: [_deployment(name, model, entry, endpoints[entry.provider]) for entry in model.served_by]
            for name, model in config.models.items()
        },
        endpoints,
    )
    for model in models.values():
        _check_fallbacks(model, models)
    _check_ambiguity(models)
    return models


def _deployment(name: str, model: ModelConfig, entry: DeploymentConfig, endpoint: Endpoint) -> Deployment:
    provider, provider_name = endpoint.provider, entry.name or model.name or name
    listed_name = entry.priced_as or model.priced_as or provider_name
    listed = endpoint.list_price(listed_name)
    listed = listed and listed.times(Fraction(provider.price_factor))
    given = entry.price or model.price
    price = ConfiguredPrice(given, listed) if given else listed
    if price is None:
        raise SetupError(
            f"models.{name}.price: no price is known for {listed_name!r}. Give one in USD per million tokens, "
            "such as {input: 0.25, output: 2}, or zeros for a free model. Or name a listed model in `priced_as`."
        )
    context_tokens = entry.context_tokens or model.context_tokens or (listed and listed.listing.context_window)
    cap = model.max_output_tokens or USUAL_CAP
    info = ModelInfo(name, provider_name, endpoint.apis_of(listed_name), context_tokens or DEFAULT_CONTEXT_TOKENS, cap)
    searches = bool(SEARCHING_MODEL.search(provider_name))
    return Deployment(info, model, entry.provider, provider, endpoint, price, searches, entry.weight)


def _check_ambiguity(models: Models) -> None:
    owners = {name: name for name in models}
    for name, deployments in models.deployments.items():
        for alias in models[name].config.aliases:
            if owners.setdefault(alias, name) != name:
                raise SetupError(f"models.{name}.aliases: {alias!r} already means {owners[alias]!r}. Remove it.")
        if len({deployment.id for deployment in deployments}) < len(deployments):
            raise SetupError(f"models.{name}.deployments: two have the same provider and name. Remove one.")


def _check_fallbacks(model: Deployment, models: Mapping[str, Deployment]) -> None:
    place = f"models.{model.info.name}.fallbacks"
    for name in model.config.fallbacks:
        if name not in models:
            raise SetupError(f"{place}: {name!r} is not defined. {suggest(name, models)}")
