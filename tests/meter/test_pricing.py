"""What a call costs, beforehand and afterwards."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from broker.config.operations import RetentionConfig
from broker.errors import SetupError
from broker.ops import retention
from broker.providers.formats import FORMATS
from broker.providers.prices import ListPrice, Usage, find_listing
from broker.testing import says
from broker.util import clock
from tests.support import PRICE, SHARED, assert_nothing_held, eventually, ledger, sql

RECORDED = Path(os.getenv("BROKER_TEST_USAGE") or SHARED / "usage/provider-usage.jsonl")
HELLO = [{"role": "user", "content": "Hello"}]
PATHS = {
    "openai-chat": "/llm/v1/chat/completions",
    "openai-responses": "/llm/v1/responses",
    "anthropic": "/llm/v1/messages",
    "gemini": "/llm/v1beta/models/fast:generateContent",
}
BODIES = {
    "openai-chat": {"model": "fast", "messages": HELLO},
    "openai-responses": {"model": "fast", "input": "Hello"},
    "anthropic": {"model": "fast", "messages": HELLO, "max_tokens": 1000},
    "gemini": {"contents": [{"parts": [{"text": "Hello"}]}]},
}
FAST = {"provider": "scripted", "name": "scripted-1", "price": PRICE, "context_tokens": 100_000}
SEARCH = {
    "openai-chat": {"web_search_options": {}},
    "openai-responses": {"input": [{"type": "additional_tools", "tools": [{"type": "web_search_preview"}]}]},
    "anthropic": {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 99}]},
    "gemini": {"tools": {"google_search": {}}},
}
SEARCHED_TWICE = {
    "openai-chat": {},
    "openai-responses": {"tool_usage": {"web_search": {"num_requests": 2}}},
    "anthropic": {"usage": {"input_tokens": 100, "output_tokens": 20, "server_tool_use": {"web_search_requests": 2}}},
    "gemini": {"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]},
}


def post(broker, api, by="app", **fields):
    return broker.client(by).post(PATHS[api], json=BODIES[api] | fields)


def held_for(broker, provider, api, **fields):
    provider.script, provider.asked = [says("ok", wait_for=(release := threading.Event()))], []
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(post, broker, api, **fields)
        eventually(lambda: provider.asked or calling.done())
        found = sql(broker, "SELECT amount FROM holds")
        release.set()
    assert calling.result().status_code == 200, calling.result().text
    return found[0]["amount"] / 10**9


@pytest.mark.skipif(not RECORDED.exists(), reason="the recorded usage payloads are not here")
def test_every_recorded_payload_is_counted_right():
    records = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    assert {record["api"] for record in records} == set(FORMATS)
    for record in records:
        expected, raw = dict(record["expected"]), record["body"].get("usage", {})
        if record["api"] == "openai-chat":
            expected["output_tokens"] = max(
                expected["output_tokens"], raw.get("total_tokens", 0) - raw["prompt_tokens"]
            )
            # The source of these figures overlooks where Mistral and Kimi count cache hits.
            hits = raw.get("num_cached_tokens") or raw.get("cached_tokens") or 0
            expected["cache_read_tokens"] = expected["cache_read_tokens"] or hits
        usage = FORMATS[record["api"]].usage(record["body"]) or Usage()
        assert expected == {
            "input_tokens": usage.all_input,
            "output_tokens": usage.all_output,
            "cache_read_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write + usage.cache_write_1h,
        }, record
        outside = [i for i in raw.get("iterations") or () if i["type"] in ("compaction", "advisor_message")]
        counted = [(side.input, side.output) for _, side in usage.side_passes]
        assert counted == [(i["input_tokens"], i["output_tokens"]) for i in outside]


@pytest.mark.parametrize(
    ("api", "tokens", "usd"),
    [
        ("openai-chat", {"input_tokens": 100, "cache_read_tokens": 900}, "0.00019"),
        ("anthropic", {"input_tokens": 3, "cache_write_tokens": 1000}, "0.001253"),
    ],
)
def test_a_cached_token_is_billed_once(start, provider, api, tokens, usd):
    provider.script = [says("ok", output_tokens=0, **tokens)]
    post(broker := start(api=api), api)
    assert ledger(broker)[0]["cost_usd"] == usd


def test_compaction_and_an_advisor_are_billed_at_their_own_models_rates(start, provider):
    iterations = [
        {"type": "compaction", "input_tokens": 50_000, "output_tokens": 100},
        {"type": "message", "input_tokens": 100, "output_tokens": 20},
        {"type": "advisor_message", "model": "wise-1", "input_tokens": 1000, "output_tokens": 10},
    ]
    provider.script = [says("ok", reply_fields={"usage": iterations[1] | {"iterations": iterations}})]
    wise = FAST | {"name": "wise-1", "price": {"input": 10, "output": 50}}
    rules = "p, team:support, call, tool/provider.advisor, allow\np, other, call, model/wise, deny"
    broker = start(rules, api="anthropic", models={"fast": FAST | {"tool_prices": {"advisor": 0}}, "wise": wise})
    tools = [{"type": "advisor_20260301", "name": "advisor", "model": "wise-1"}]
    assert post(broker, "anthropic", "other", tools=tools).status_code == 403
    assert post(broker, "anthropic", tools=tools).status_code == 200
    [row] = ledger(broker)
    assert (row["cost_usd"], row["input_tokens"], row["output_tokens"]) == ("0.0612", 51_100, 130)
    assert "overrun_usd" not in row["detail"]


@pytest.mark.parametrize("api", PATHS)
def test_a_providers_tool_needs_a_rule_by_name_and_a_price(start, provider, api):
    provider.script = [says("ok", reply_fields=SEARCHED_TWICE[api])]
    rule, models = (
        "p, app, call, tool/provider.web_search, allow",
        {"fast": FAST | {"tool_prices": {"web_search": 0.01}}},
    )
    assert "tool_prices.web_search" in post(start(rule, api=api, executors={}), api, **SEARCH[api]).text
    broker = start(rule, api=api, executors={}, models=models)
    for by in ("other", "admin"):
        assert post(broker, api, by, **SEARCH[api]).status_code == 403
    assert provider.asked == []
    assert post(broker, api, **SEARCH[api]).status_code == 200
    # The chat format does not say how often it searched.
    assert ledger(broker)[0]["cost_usd"] == ("0.0102" if api == "openai-chat" else "0.0202")
    sent = provider.asked[0].body
    assert api != "anthropic" or sent["tools"][0]["max_uses"] == 5
    assert api != "openai-responses" or sent["max_tool_calls"] == 5
    assert held_for(broker, provider, api, **SEARCH[api]) > 0.1 + 0.05


def test_what_a_provider_stores_is_only_for_its_owner(start, provider):
    api = "openai-responses"
    broker = start(providers={"scripted": provider.config(api) | {"owners": {"file-1": "other"}}}, executors={})
    first = post(broker, api).json()
    file = [{"role": "user", "content": [{"type": "input_file", "file_id": "file-1"}]}]
    item = [{"type": "item_reference", "id": first["output"][0]["id"]}]
    for fields, owner in [
        ({"previous_response_id": first["id"]}, "app"),
        ({"input": item}, "app"),
        ({"input": file}, "other"),
    ]:
        for by in ("app", "other"):
            assert post(broker, api, by, **fields).status_code == (200 if by == owner else 403)
    assert held_for(broker, provider, api, previous_response_id=first["id"], max_output_tokens=100) < 0.002
    assert post(broker, api, background=True).status_code == 400


def test_the_hold_grows_only_with_what_a_request_can_bring_about(start, provider):
    broker = start(api="anthropic", models={"fast": FAST | {"price": PRICE | {"cache_write_1h": 2}}})

    def held(part):
        return held_for(broker, provider, "anthropic", max_tokens=1, messages=[{"role": "user", "content": [part]}])

    text, source = {"type": "text", "text": "x" * 9300}, {"type": "base64", "data": "A" * 500_000}
    assert held(text) == pytest.approx(0.01, rel=0.02)
    assert held(text | {"cache_control": {"type": "ephemeral"}}) == pytest.approx(0.0125, rel=0.02)
    assert held(text | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}) == pytest.approx(0.02, rel=0.02)
    assert held({"type": "image", "source": source}) == pytest.approx(0.0068, rel=0.02)
    assert held({"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}) >= 0.1
    assert_nothing_held(broker)


def test_gemini_is_capped_under_either_spelling(start, provider):
    broker = start(api="gemini", executors={}, models={"fast": FAST | {"max_output_tokens": 16_000}})
    config = {"max_output_tokens": 60_000, "candidate_count": 2}
    assert held_for(broker, provider, "gemini", generation_config=config, extra=1) > 2 * 16_000 * 5e-6
    assert provider.asked[0].body == BODIES["gemini"] | {
        "generationConfig": {"maxOutputTokens": 16_000, "candidateCount": 2},
        "extra": 1,
    }


@pytest.mark.parametrize(
    ("seller", "name", "tier"),
    [
        ("google", "gemini-2.5-pro", {}),
        ("anthropic", "claude-sonnet-4-5", {}),
        ("openai", "gpt-5", {"service_tier": "priority"}),
    ],
)
@pytest.mark.parametrize("tokens", [1000, 200_000, 200_001])
def test_list_prices_agree_with_their_source_at_each_size_and_tier(seller, name, tier, tokens):
    import genai_prices

    listed = genai_prices.Usage(input_tokens=tokens, cache_read_tokens=500, output_tokens=70)
    expected = genai_prices.calc_price(listed, name, provider_id=seller, price_context=tier).total_price
    rates = ListPrice(find_listing(name, "http://127.0.0.1")).rates(tokens, tier)
    assert Decimal(rates.cost(Usage(input=tokens - 500, cache_read=500, output=70))) / 10**9 == expected


def test_a_model_with_no_price_is_refused_by_its_setting(start):
    with pytest.raises(SetupError, match=r"models\.fast\.price"):
        start(models={"fast": {"provider": "scripted", "name": "claude-sonnet-4-5-mytune"}})


def test_a_configured_price_follows_the_list_through_tiers_and_sizes(start, provider):
    # Half the list price, which doubles for priority, and for long input with output at one and a half.
    half = {"provider": "scripted", "name": "gpt-5.4", "price": {"input": 1.25, "output": 7.5}}
    broker = start(models={"fast": half})
    usual = held_for(broker, provider, "openai-chat")
    assert held_for(broker, provider, "openai-chat", service_tier="priority") == pytest.approx(2 * usual, rel=0.01)
    provider.script = [says("ok", input_tokens=300_000, output_tokens=1000)]
    post(broker, "openai-chat")
    assert [row["cost_usd"] for row in ledger(broker)] == ["0.000275", "0.00055", "0.76125"]


def test_a_tier_is_sent_only_if_it_has_a_price(start, provider):
    long = {"above_tokens": 50_000, "input_factor": 3, "output_factor": 1.5}
    broker = start(models={"fast": FAST | {"price": PRICE | {"tier_factors": {"priority": 2}, "long_context": long}}})
    provider.script = [says("ok", input_tokens=60_000, output_tokens=1000)]
    refused = post(broker, "openai-chat", service_tier="ultrafast")
    assert (refused.status_code, provider.asked) == (403, []) and "price.tier_factors" in refused.text
    for tier in "auto", "priority":
        post(broker, "openai-chat", service_tier=tier)
    assert [row["cost_usd"] for row in ledger(broker)] == ["0.1875", "0.375"]


def test_a_stored_id_is_forgotten_once_the_provider_has(start, monkeypatch):
    broker, now = start(api=(api := "openai-responses"), executors={}), clock.now_ms()
    first = post(broker, api).json()
    for days, status in (59, 200), (61, 403):
        monkeypatch.setattr(clock, "now_ms", lambda days=days: now + days * retention.DAY_MS)
        broker.run(retention.prune(broker.services.store, broker.services.storage, RetentionConfig()))
        assert post(broker, api, previous_response_id=first["id"]).status_code == status
