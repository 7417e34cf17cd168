"""What the config's providers and models come to: addresses, list prices, names, and errors."""

from decimal import Decimal

import pytest
from pydantic import ValidationError

from broker.config import Config
from broker.errors import BrokerError, SetupError
from broker.providers.deployments import load_models

BEDROCK = {"cloud": "bedrock", "api": "anthropic", "region": "us-east-1"}
GLOBAL = {"cloud": "vertex", "api": "anthropic", "project": "acme", "region": "global"}
REGIONAL = GLOBAL | {"region": "europe-west1"}
AZURE = {"cloud": "azure", "api": "openai-responses", "base_url": "https://llm.acme.example/openai/v1"}
FREE = {"provider": "it", "price": {"input": 0, "output": 0}}


def load(provider, **models):
    return load_models(Config.model_validate({"providers": {"it": provider}, "models": models}))


@pytest.mark.parametrize(
    ("provider", "model", "usd"),
    [
        (BEDROCK, "global.anthropic.claude-sonnet-4-6", "3"),
        (BEDROCK, "us.anthropic.claude-sonnet-4-6", "3.3"),
        (BEDROCK, "eu.anthropic.claude-sonnet-4-5-20250929-v1:0", "3.3"),
        (BEDROCK, "global.anthropic.claude-opus-4-5-20251101-v1:0", "5"),
        (BEDROCK, "anthropic.claude-opus-5-6", "4.4"),
        (BEDROCK, "anthropic.claude-3-5-sonnet-20241022-v2:0", "3"),
        (BEDROCK, "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-sonnet-4-6", "3.3"),
        (BEDROCK, "us.amazon.nova-pro-v1:0", "0.8"),
        (BEDROCK, "openai.gpt-oss-120b", "0.15"),
        (GLOBAL, "claude-sonnet-4-5@20250929", "3"),
        (REGIONAL, "claude-sonnet-4-5@20250929", "3.3"),
        (REGIONAL, "claude-opus-5-6", "4.4"),
        (REGIONAL, "claude-sonnet-4@20250514", "3"),
        (AZURE, "gpt-5.4", "2.5"),
        (AZURE, "claude-sonnet-4-6", "3"),
        (AZURE, "text-embedding-3-small", "0.02"),
        (AZURE | {"price_factor": "1.1"}, {"name": "prod-eu", "priced_as": "gpt-5.4"}, "2.75"),
    ],
)
def test_list_prices(provider, model, usd):
    models = load(provider, it={"provider": "it"} | ({"name": model} if isinstance(model, str) else model))
    assert models["it"].price.rates(1, {}).input == Decimal(usd) * 10**9


@pytest.mark.parametrize(
    ("provider", "name"),
    [
        (BEDROCK, "us.anthropic.claude-sonnet-4-6-mytune"),
        (BEDROCK, "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1b2c3"),
        (BEDROCK | {"region": "us-gov-west-1"}, "anthropic.claude-sonnet-4-6"),
        (AZURE, "prod-eu"),
    ],
)
def test_no_price_is_guessed(provider, name):
    with pytest.raises(SetupError, match="priced_as"):
        load(provider, it={"provider": "it", "name": name})


@pytest.mark.parametrize(
    ("provider", "host"),
    [
        (BEDROCK, "bedrock-runtime.us-east-1.amazonaws.com"),
        (GLOBAL, "aiplatform.googleapis.com"),
        (GLOBAL | {"region": "eu"}, "aiplatform.eu.rep.googleapis.com"),
        (REGIONAL, "europe-west1-aiplatform.googleapis.com"),
    ],
)
def test_a_region_gives_the_address(provider, host):
    assert load(provider, it=FREE)["it"].endpoint.base_url == f"https://{host}"


@pytest.mark.parametrize(
    ("provider", "said"),
    [
        (BEDROCK | {"cloud": "bedrok"}, "providers.it.cloud.*Did you mean 'bedrock'"),
        (BEDROCK | {"region": None}, "providers.it.region"),
        (BEDROCK | {"api": "gemini"}, "providers.it.api.*does not serve gemini"),
        (BEDROCK | {"credentials": {"access_key_id": "a"}}, "credentials.*{access_key_id, secret_access_key}"),
        (BEDROCK | {"credentials": {"profile": "a"}, "api_key": "b"}, "not both"),
        (GLOBAL | {"project": None}, "providers.it.project"),
        (AZURE | {"base_url": None}, "providers.it.base_url"),
        (AZURE | {"base_url": "https://a.example/openai/deployments/b"}, "api-version"),
        (AZURE | {"headers": {"X-Org": "a\r\nb"}}, "line break"),
        ({"api": "anthropic"}, "providers.it.base_url"),
        ({"api": "anthropic", "base_url": "https://a.example", "region": "eu"}, "region: a provider with no `cloud`"),
    ],
)
def test_a_provider_that_cannot_work_says_why(provider, said):
    with pytest.raises((SetupError, ValidationError), match=said):
        load(provider)


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ({}, "either `provider` or `deployments`"),
        (FREE | {"deployments": [FREE]}, "either `provider` or `deployments`"),
        ({"deployments": [FREE, FREE | {"provider": "other"}]}, "models.one.deployments.1.provider"),
        ({"deployments": [FREE, FREE]}, "the same provider and name"),
        (FREE | {"aliases": ["two"]}, "already means 'two'"),
    ],
)
def test_a_model_that_cannot_work_says_why(model, said):
    with pytest.raises((SetupError, ValidationError), match=said):
        load(BEDROCK, one=model, two=FREE)


def test_names_are_found_most_specific_first():
    served = [FREE | {"name": "a", "context_tokens": 9000}, FREE | {"name": "claude-b", "context_tokens": 8000}]
    models = load(
        BEDROCK,
        big=FREE | {"aliases": ["claude-*"]},
        small=FREE | {"aliases": ["claude-haiku-*"]},
        two={"deployments": served},
    )
    found = [models.find(name).info.name for name in ("claude-opus-5", "claude-haiku-5", "claude-b")]
    assert found == ["big", "small", "two"]
    assert models.find("claude-haiku-5", default="two").info.context_tokens == 8000
    with pytest.raises(BrokerError, match="There is no model"):
        models.find("gpt-5")


def test_gemini_on_vertex_costs_what_it_does_at_google():
    direct = {"api": "gemini", "base_url": "https://generativelanguage.googleapis.com"}
    named = (direct, "gemini-2.5-pro"), (GLOBAL, "google/gemini-2.5-pro")
    first, second = (load(provider, it={"provider": "it", "name": name})["it"].price for provider, name in named)
    assert first.rates(1, {}) == second.rates(1, {})


def test_a_cloud_serves_each_model_in_its_makers_format():
    models = load(GLOBAL | {"api": ["anthropic", "gemini"]}, **{"claude-x": FREE, "gemini-x": FREE, "other": FREE})
    assert [model.info.apis for model in models.values()] == [["anthropic"], ["gemini"], ["anthropic", "gemini"]]
