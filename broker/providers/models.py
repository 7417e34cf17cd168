"""The configured models, each with its provider and a price."""

from dataclasses import dataclass

from broker.config import Config
from broker.config.models import ModelConfig, ProviderConfig
from broker.errors import SetupError, suggest
from broker.executor import Json, ModelInfo
from broker.providers.prices import ConfiguredPrice, ListPrice, Price, Usage, find_listing
from broker.util.money import to_nano

DEFAULT_CONTEXT_TOKENS = 1_000_000
# A token is at least a byte. This covers what providers add themselves, such as a preamble about tools.
ADDED_INPUT_TOKENS = 600
LEAST_USEFUL_CAP = 256


@dataclass(frozen=True, slots=True)
class Model:
    info: ModelInfo
    provider_name: str
    provider: ProviderConfig
    price: Price
    config: ModelConfig

    @property
    def tool_uses(self) -> int:
        return self.config.max_tool_uses

    def tool_price(self, tool: str) -> int | None:
        """For one use of a tool that the provider runs."""
        given = self.config.tool_prices.get(tool)
        return self.price.tool(tool) if given is None else to_nano(given)

    @property
    def facts(self) -> Json:
        return {"name": self.info.name, "provider": self.provider_name}

    @property
    def key(self) -> str:
        return self.provider.api_key.get_secret_value() if self.provider.api_key else ""

    @property
    def least_cost(self) -> int:
        """About the smallest hold that a call could need."""
        output = min(LEAST_USEFUL_CAP, self.info.max_output_tokens)
        return self.price.rates(0, {}).cost(Usage(input=ADDED_INPUT_TOKENS, output=output))

    def url(self, path: str) -> str:
        return self.provider.base_url.rstrip("/") + path


def load_models(config: Config) -> dict[str, Model]:
    models = {}
    for name, entry in config.models.items():
        provider, provider_name = config.providers[entry.provider], entry.name or name
        listing = find_listing(provider_name, provider.base_url)
        listed = ListPrice(listing) if listing else None
        price = ConfiguredPrice(entry.price, listed) if entry.price else listed
        if price is None:
            raise SetupError(
                f"models.{name}.price: no price is known for {provider_name!r}. Give one in USD per million tokens, "
                "such as {input: 0.25, output: 2}, or zeros for a free model."
            )
        context_tokens = entry.context_tokens or (listing and listing.context_window) or DEFAULT_CONTEXT_TOKENS
        info = ModelInfo(name, provider_name, provider.api, context_tokens, entry.max_output_tokens)
        models[name] = Model(info, entry.provider, provider, price, entry)
    for model in models.values():
        _check_fallbacks(model, models)
    return models


def _check_fallbacks(model: Model, models: dict[str, Model]) -> None:
    place = f"models.{model.info.name}.fallbacks"
    for name in model.config.fallbacks:
        if name not in models:
            raise SetupError(f"{place}: {name!r} is not defined. {suggest(name, models)}")
        if not set(model.info.apis) & set(models[name].info.apis):
            formats = " or ".join(model.info.apis)
            raise SetupError(f"{place}: {name!r} does not speak {formats}, and requests are not translated. Remove it.")
