"""Holds and estimates are near the truth, and a cap can be used to its end."""

import base64
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from broker.ledger import holds
from broker.testing import says
from tests.meter.test_pricing import FAST, HELLO, PATHS, held_for, post
from tests.support import PRICE, assert_nothing_held, eventually, ledger, sql, total

OPUS = {"provider": "scripted", "price": {"input": 5, "output": 25, "cache_read": 0.5, "cache_write": 6.25}}
ROOMY = {"fast": {"provider": "scripted", "price": PRICE}}
PAGES = zlib.compress(b"<< /Type /Pages /Count 2 >> << /Type /Page >> << /Type /Page >>")
PDF = base64.b64encode(b"%PDF-1.7\n1 0 obj << /Type /ObjStm >> stream\n" + PAGES + b"\nendstream").decode()
WITH_PDF = {
    "anthropic": {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
    "openai-chat": {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}},
}


def conversation(api, texts):
    if api == "gemini":
        turns = [{"role": ("user", "model")[n % 2], "parts": [{"text": text}]} for n, text in enumerate(texts)]
        return {"contents": turns}
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    if api == "anthropic":
        return {"messages": turns, "cache_control": {"type": "ephemeral"}, "max_tokens": 32_000}
    return {"messages" if api == "openai-chat" else "input": turns}


@pytest.mark.parametrize(("api", "limit"), [*((api, 1) for api in PATHS), ("anthropic", 2), ("anthropic", 5)])
def test_a_growing_cached_conversation_can_use_its_cap_to_the_end(start, provider, api, limit):
    provider.counts_tokens, provider.script = True, [says("Go on.", output_tokens=300)]
    budgets = {"all": {"for": "*", "limit_usd": limit}}
    broker, texts = start(api=api, executors={}, models={"fast": OPUS}, budgets=budgets), ["Start. " * 8000]
    while (reply := post(broker, api, **conversation(api, texts))).status_code == 200:
        texts += ["Go on.", f"Result {len(texts)}. " * 500]
    assert reply.status_code == 402, reply.text
    next_input = provider.served[-1].all_input_tokens + len(texts[-1]) // 4
    worst_case = (next_input * Decimal("6.25") + 1024 * 25) / 10**6
    assert 0 <= limit - total(rows := ledger(broker)) <= Decimal("1.25") * worst_case
    assert not any("overrun_usd" in row["detail"] for row in rows)
    assert_nothing_held(broker)


def test_a_cache_mark_that_moves_does_not_lose_what_the_provider_has_billed(start, provider):
    provider.counts_tokens, provider.script = True, [says("Go on.", output_tokens=300)]
    broker = start(executors={}, models={"fast": OPUS}, budgets={"all": {"for": "*", "limit_usd": 1}})
    earlier, part = [], {"type": "text", "text": "Start. " * 8000}
    while True:
        marked = {"role": "user", "content": [part | {"cache_control": {"type": "ephemeral"}}]}
        if (reply := post(broker, "openai-chat", messages=[*earlier, marked])).status_code != 200:
            break
        earlier += [{"role": "user", "content": [part]}, {"role": "assistant", "content": "Go on."}]
        part = {"type": "text", "text": "Result. " * 500}
    worst_case = ((provider.served[-1].all_input_tokens + 1000) * Decimal("6.25") + 1024 * 25) / 10**6
    assert reply.status_code == 402 and 0 <= 1 - total(rows := ledger(broker)) <= Decimal("1.25") * worst_case
    assert not any("overrun_usd" in row["detail"] for row in rows)


def test_nothing_is_counted_while_there_is_room(start, provider):
    broker = start(api="anthropic", budgets={"all": {"for": "*", "limit_usd": 100}})
    assert post(broker, "anthropic", **conversation("anthropic", ["word " * 9000])).status_code == 200
    assert provider.counted == []


@pytest.mark.parametrize("api", WITH_PDF)
def test_a_pdf_is_held_and_estimated_by_its_pages(start, provider, api):
    broker = start(api=api, models=ROOMY)
    fields = {"messages": [{"role": "user", "content": [WITH_PDF[api]]}], "max_tokens": 100}
    assert 0.002 < held_for(broker, provider, api, **fields) < 0.025
    provider.script = [says("ok", drop_after=0)]
    post(broker, api, stream=True, **fields)
    assert [(row["basis"], float(row["cost_usd"]) < 0.025) for row in ledger(broker)][1] == ("estimated", True)


def test_a_document_by_url_is_held_at_the_context_but_not_estimated_at_it(start, provider):
    broker = start(api="anthropic", models=ROOMY)
    document = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}
    messages = [{"role": "user", "content": [document]}]
    assert held_for(broker, provider, "anthropic", messages=messages) > 1
    provider.script = [says("ok", drop_after=0)]
    post(broker, "anthropic", messages=messages)
    assert 0.05 < float(ledger(broker)[1]["cost_usd"]) < 0.06


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "limit", "providers_limit", "sent"),
    [
        ({}, 100, 128_000, 32_000),
        ({"max_output_tokens": 9000}, 100, 128_000, 9000),
        ({}, 100, 20_000, 20_000),
        ({}, 0.2, 128_000, 16_000),
    ],
)
def test_a_callers_cap_is_honoured_or_a_header_says_so(start, provider, stream, model, limit, providers_limit, sent):
    provider.max_output_tokens = providers_limit
    broker = start(api="anthropic", models={"fast": FAST | model}, budgets={"all": {"for": "*", "limit_usd": limit}})
    reply = post(broker, "anthropic", max_tokens=32_000, stream=stream)
    assert (reply.status_code, provider.asked[0].cap) == (200, sent)
    assert reply.headers.get("broker-output-cap") == (None if sent == 32_000 else str(sent))


@pytest.mark.parametrize("configured", [{"context_tokens": 8192}, {}])
def test_a_cap_fits_the_context(start, provider, configured):
    provider.vendor, provider.context_tokens = "vllm", 8192
    broker = start(models={"fast": ROOMY["fast"] | configured})
    assert post(broker, "openai-chat").status_code == 200
    assert 8000 < provider.asked[0].cap < 8192
    assert len(provider.refused) == (0 if configured else 1)


def test_a_large_cap_does_not_make_a_crash_dearer(start, provider):
    provider.script = [says("ok", wait_for=(release := threading.Event()))]
    broker = start(api="anthropic", models=ROOMY)

    async def expire():
        await broker.services.store.write(holds.abandon, expired_by_ms=2**60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(post, broker, "anthropic", max_tokens=128_000)
        eventually(lambda: provider.asked)
        try:
            broker.run(expire())
            [row] = ledger(broker)
        finally:
            release.set()
    assert (row["basis"], float(row["cost_usd"])) == ("estimated", pytest.approx(16_000 * 5e-6, rel=0.02))


@pytest.fixture
def crowded(start, provider):
    """Two calls hold $0.16 of $0.20 until they are released, and one more of their size waits."""
    release = threading.Event()
    provider.script = lambda asked: says("ok", wait_for=None if asked.prompt == "tiny" else release)
    broker = start(budgets={"company": {"for": "*", "limit_usd": 0.2}})
    with ThreadPoolExecutor(10) as pool:
        first = [pool.submit(post, broker, "openai-chat") for _ in range(2)]
        eventually(lambda: len(provider.asked) == 2)
        yield broker, pool, release
        release.set()
        assert [call.result().status_code for call in first] == [200, 200]


def waiters(broker):
    return broker.services.meter._holds._waiters


def test_a_call_that_fits_goes_while_larger_ones_wait(crowded):
    broker, pool, release = crowded
    large = pool.submit(post, broker, "openai-chat")
    eventually(lambda: waiters(broker))
    tiny = post(broker, "openai-chat", "other", messages=[{"role": "user", "content": "tiny"}], max_tokens=10)
    assert (tiny.status_code, large.done()) == (200, False)
    release.set()
    assert large.result().status_code == 200


def test_small_calls_cannot_take_the_room_that_a_large_one_waits_for(start, provider):
    gates = {"first": threading.Event(), "small": threading.Event()}
    provider.script = lambda asked: says("ok", wait_for=gates.get(asked.prompt))
    broker = start(budgets={"company": {"for": "*", "limit_usd": 0.1}})

    def ask(text, cap):
        return pool.submit(post, broker, "openai-chat", messages=[{"role": "user", "content": text}], max_tokens=cap)

    with ThreadPoolExecutor(10) as pool:
        calls = [ask("first", 6000)]
        eventually(lambda: provider.asked)
        large = ask("large", 16_000)
        eventually(lambda: waiters(broker))
        calls += [ask("small", 1500) for _ in range(6)]
        eventually(lambda: len(waiters(broker)) == 5 and len(provider.asked) == 3)
        gates["first"].set()
        assert large.result().status_code == 200
        gates["small"].set()
        assert {call.result().status_code for call in calls} == {200}
    assert [(asked.prompt, asked.cap) for asked in provider.asked][3] == ("large", 16_000)


def test_a_call_that_other_holds_keep_out_is_not_told_to_top_up(crowded, monkeypatch):
    broker, _, _ = crowded
    monkeypatch.setattr("broker.ledger.queue.HOLD_TIMEOUT_S", 0)
    refused = post(broker, "openai-chat", messages=HELLO, n=40, max_tokens=256)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "budget_busy")
    assert "has $0.20 left, but calls under way hold $0.16" in refused.text
    assert len(sql(broker, "SELECT id FROM holds")) == 2
