"""The bill is the provider's, and no field of a request escapes policy, ownership or the hold."""

import pytest

from broker.providers.prices import ListPrice, find_listing, regional_factor
from broker.testing import says
from tests.meter.test_pricing import FAST, held_for, post
from tests.support import ledger


@pytest.mark.parametrize(
    ("api", "name", "asked", "usage", "usd"),
    [
        (
            "anthropic",
            "claude-opus-5",
            {"inference_geo": "us"},
            {"input_tokens": 1000, "inference_geo": "us"},
            "0.0055",
        ),
        ("anthropic", "claude-opus-5", {}, {"input_tokens": 1000, "inference_geo": "global"}, "0.005"),
        (
            "gemini",
            "gemini-3.5-flash",
            {"serviceTier": "flex"},
            {"promptTokenCount": 1000, "serviceTier": "flex"},
            "0.00075",
        ),
        (
            "gemini",
            "gemini-3.5-flash",
            {"serviceTier": "flex"},
            {"promptTokenCount": 1000, "serviceTier": "standard"},
            "0.0015",
        ),
        ("openai-chat", "gpt-5.4", {}, {"prompt_tokens": 1000, "cost_in_usd_ticks": 70_000_000}, "0.007"),
        (
            "openai-responses",
            "gpt-6.1-terra",
            {},
            {
                "input_tokens": 1000,
                "input_tokens_details": {
                    "cache_write_tokens": 1000,
                    "cache_write_tokens_details": {"ttl_12h_tokens": 1000},
                },
            },
            "0.0025",
        ),
    ],
)
def test_each_tier_region_and_cache_rate_is_billed(start, provider, api, name, asked, usage, usd):
    provider.script = [says("ok", reply_fields={"usageMetadata" if api == "gemini" else "usage": usage})]
    broker = start(api=api, executors={}, models={"fast": {"provider": "scripted", "name": name}})
    assert post(broker, api, **asked).status_code == 200
    assert ledger(broker)[0]["cost_usd"] == usd


@pytest.mark.parametrize(
    ("url", "usd"),
    [("https://acme.openai.azure.com/openai/v1", "1.00"), ("https://eu.api.openai.com/v1", "1.10")],
)
def test_a_list_price_follows_the_address(url, usd):
    listing = find_listing("gpt-6.1-terra", url)
    assert ListPrice(listing, regional_factor(listing, url)).rates(0, {}).in_usd["input"] == usd


def test_an_anthropic_thread_is_its_owners_and_is_held(start, provider):
    provider.script = [says("ok", input_tokens=50_000)]
    broker = start(api="anthropic", models={"fast": FAST})
    first = post(broker, "anthropic", thread={"type": "create"}).json()
    thread = {"type": "continue", "previous_message_id": first["id"]}
    assert post(broker, "anthropic", "other", thread=thread).status_code == 403
    assert held_for(broker, provider, "anthropic", thread=thread) > 0.05


def test_the_providers_own_fallbacks_are_judged_held_and_billed(start, provider):
    dear = FAST | {"name": "dear-1", "price": {"input": 10, "output": 50}}
    broker = start("p, other, call, model/dear, deny", api="anthropic", models={"fast": FAST, "dear": dear})
    fallbacks = [{"model": "dear-1", "max_tokens": 64_000}]
    assert "list models by name" in post(broker, "anthropic", fallbacks="default").text
    assert post(broker, "anthropic", "other", fallbacks=fallbacks).status_code == 403
    assert held_for(broker, provider, "anthropic", fallbacks=fallbacks) > 1000 * 55e-6
    assert provider.asked[0].body["fallbacks"] == [{"model": "dear-1", "max_tokens": 1000}]
    served = {"type": "fallback_message", "model": "dear-1", "input_tokens": 100, "output_tokens": 20}
    declined = {"type": "message", "model": "scripted-1", "input_tokens": 100, "output_tokens": 10}
    usage = {"input_tokens": 100, "output_tokens": 20, "iterations": [declined, served]}
    provider.script = [says("ok", reply_fields={"usage": usage})]
    post(broker, "anthropic", fallbacks=fallbacks)
    assert [(row["model"], row["cost_usd"]) for row in ledger(broker)][1] == ("dear", "0.00215")


def test_a_call_with_no_output_warms_the_cache(start, provider):
    assert post(start(api="anthropic"), "anthropic", max_tokens=0).status_code == 200
    assert provider.asked[0].body["max_tokens"] == 0


def test_plain_reasoning_is_no_reference_to_stored_reasoning(start, provider):
    provider.vendor, provider.script = "deepseek", [says("ok", thinking="Hm.")]
    broker, hello = start(api=(api := "openai-responses")), {"role": "user", "content": "Hello"}
    output = post(broker, api, store=False).json()["output"]
    assert post(broker, api, store=False, input=[hello, *output, hello]).status_code == 200
