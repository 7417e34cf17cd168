"""The configured models, each with its provider and a price."""

from dataclasses import dataclass

from broker.config import Config
from broker.config.models import ProviderConfig
from broker.errors import SetupError
from broker.executor import Json, ModelInfo
from broker.meter.prices import FixedPrice, ListPrice, Price, Usage, find_listing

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
        context_tokens = entry.context_tokens
        price: Price
        if entry.price:
            price = FixedPrice(entry.price)
        elif listing := find_listing(provider_name, provider.base_url):
            price, context_tokens = ListPrice(listing), context_tokens or listing.context_window
        else:
            raise SetupError(
                f"models.{name}.price: no price is known for {provider_name!r}. Give one in USD per million tokens, "
                "such as {input: 0.25, output: 2}, or zeros for a free model."
            )
        info = ModelInfo(
            name, provider_name, provider.api, context_tokens or DEFAULT_CONTEXT_TOKENS, entry.max_output_tokens
        )
        models[name] = Model(info, entry.provider, provider, price)
    return models
