"""A failure is never a success, however the provider sends it."""

from decimal import Decimal

import pytest

from broker.errors import BrokerError
from broker.identity import Caller
from broker.providers.formats import FORMATS
from broker.providers.request import ModelRequest
from broker.scope import CallScope
from broker.testing import Turn, fails, out_of_credit, overflows, says
from broker.testing.provider import API_KEY
from broker.testing.vendors import VENDORS
from tests.meter.test_pricing import BODIES, PATHS
from tests.support import PRICE, assert_nothing_held, billed, events_of, ledger, submit, total

MODEL = {"provider": "scripted", "price": PRICE}
VARIATIONS = [*(("plain", api) for api in PATHS), *((v, "openai-chat") for v in ("openrouter", "groq", "mistral"))]


def post(broker, api, stream):
    if api == "gemini" and stream:
        return broker.client("app").post("/llm/v1beta/models/fast:streamGenerateContent?alt=sse", json=BODIES[api])
    return broker.client("app").post(PATHS[api], json=BODIES[api] | ({"stream": True} if stream else {}))


def call(broker, api, **fields):
    scope = CallScope.of_caller(broker.services.runtime_ref, Caller("app"))
    request = ModelRequest(FORMATS[api], BODIES[api] | {"model": "fast"} | fields)
    return broker.run(broker.services.meter.call(scope, request))


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("broker.meter.send.FIRST_RETRY_S", 0)


@pytest.mark.parametrize(("vendor", "api"), VARIATIONS)
def test_an_error_inside_a_200_is_retried_falls_back_and_is_free(start, provider, vendor, api):
    provider.vendor, busy = vendor, fails(503, f"Busy. Your key is {API_KEY}.", inside_200=True)
    broker = start(api=api, executors={}, models={"fast": MODEL | {"fallbacks": ["spare"]}, "spare": MODEL})
    for stream in False, True:
        provider.script, provider.asked = lambda asked: busy if asked.model == "fast" else says("ok"), []
        answer = post(broker, api, stream)
        assert (answer.status_code, "Busy" in answer.text) == (200, False)
        assert [asked.model for asked in provider.asked] == ["fast", "fast", "fast", "spare"]
        provider.script = [busy]
        refused = post(broker, api, stream)
        assert refused.status_code >= 500
        assert ("finish_reason" if vendor == "mistral" else "Busy. Your key is [redacted]") in refused.text
    assert [row["model"] for row in ledger(broker)] == ["spare", "spare"]
    assert_nothing_held(broker)


@pytest.mark.parametrize(("vendor", "api"), VARIATIONS)
def test_half_an_answer_is_an_error_and_is_paid_for(start, provider, vendor, api):
    provider.vendor = vendor
    half = fails(503, f"Broke with {API_KEY}", inside_200=True, text="Half an ans", chunk_delay_s=0.02)
    provider.script = [half]
    broker = start(api=api, executors={})
    streamed = post(broker, api, stream=True).text
    assert "provider_error" in streamed and API_KEY not in streamed and "[DONE]" not in streamed
    assert len(provider.asked) == 1
    # Where no part has reached the caller, another try can take its place.
    turns = iter([half, says("whole")])
    provider.script = lambda asked: next(turns)
    assert "Half" not in str(call(broker, api, stream=True).body)
    assert len(rows := ledger(broker)) == 3
    assert total(rows) >= billed(provider)


@pytest.mark.parametrize(("vendor", "api"), [("openrouter", "openai-chat"), ("openai", "openai-responses")])
def test_half_an_answer_fails_its_task_and_the_journal_has_no_key(start, provider, vendor, api):
    provider.vendor, provider.script = vendor, [fails(503, f"Broke with {API_KEY}", inside_200=True, text="Half")]
    task = submit(broker := start(api=api))
    assert (task["status"], "Broke with [redacted]" in task["error"]) == ("failed", True)
    assert API_KEY not in str(events_of(broker, task))


@pytest.mark.parametrize(("vendor", "api"), [(v.name, api) for v in VENDORS.values() for api in v.apis])
def test_each_vendors_overflow_has_one_code(start, provider, vendor, api):
    provider.vendor = vendor
    broker = start(api=api, executors={})
    # Mistral's failure inside a 200 has no words.
    for inside_200 in (False,) if vendor == "mistral" else (False, True):
        provider.script, provider.asked = [overflows(inside_200=inside_200)], []
        with pytest.raises(BrokerError) as refused:
            call(broker, api, stream=inside_200)
        assert (refused.value.code, len(provider.asked)) == ("context_overflow", 1)
    assert ledger(broker) == []


@pytest.mark.parametrize(("vendor", "api"), [("openai", "openai-chat"), ("anthropic", "anthropic")])
def test_a_provider_without_credit_is_not_tried_again_but_has_a_fallback(start, provider, vendor, api):
    provider.vendor = vendor
    provider.script = lambda asked: out_of_credit() if asked.model == "fast" else says("ok")
    broker = start(api=api, models={"fast": MODEL | {"fallbacks": ["spare"]}, "spare": MODEL})
    assert post(broker, api, stream=False).status_code == 200
    assert [asked.model for asked in provider.asked] == ["fast", "spare"]


@pytest.mark.parametrize("vendor", [v.name for v in VENDORS.values() if "openai-chat" in v.apis])
def test_each_vendors_chat_stream_is_put_together_and_metered(start, provider, vendor):
    provider.vendor, wanted = vendor, [("write_file", '{"path":"a"}'), ("write_file", '{"path":"b"}')]
    provider.script = [Turn("Both.", wanted, thinking="Hm.", cache_read_tokens=900)]
    broker = start(executors={})
    message = call(broker, "openai-chat", stream=True).body["choices"][0]["message"]
    assert [(c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]] == wanted
    assert (message["content"][-1]["text"] if vendor == "mistral" else message["content"]) == "Both."
    [row] = ledger(broker)
    assert (row["basis"], row["input_tokens"], row["cache_read_tokens"]) == ("metered", 1000, 900)
    assert Decimal(row["cost_usd"]) == (Decimal("0.00714") if vendor == "openrouter" else billed(provider))
