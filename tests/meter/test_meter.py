import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import SimpleNamespace

import anthropic
import openai
import pytest
from google import genai

from broker.identity import Caller
from broker.providers.formats import FORMATS
from broker.providers.request import ModelRequest
from broker.scope import CallScope
from broker.testing import Turn, calls, fails, says
from broker.testing.provider import API_KEY
from tests.support import PRICE, assert_nothing_held, billed, events_of, eventually, ledger, need_sandbox, submit, total

HELLO = [{"role": "user", "content": "Hello"}]
USAGE = {"input_tokens": 3, "cache_read_tokens": 900, "cache_write_tokens": 70, "output_tokens": 11}
every_format = pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic", "gemini"])
both_formats = pytest.mark.parametrize("api", ["openai-chat", "anthropic"])


def gemini_client(broker):
    return genai.Client(api_key=broker.key("app"), http_options={"base_url": f"{broker.url}/llm"})


def ask(broker, api, stream):
    """Through the official SDK, with an ordinary key."""
    options = {"api_key": broker.key("app"), "max_retries": 0}
    if api == "anthropic":
        messages = anthropic.Anthropic(base_url=f"{broker.url}/llm", **options).messages
        if not stream:
            return messages.create(model="fast", messages=HELLO, max_tokens=500).content[0].text
        with messages.stream(model="fast", messages=HELLO, max_tokens=500) as reply:
            return reply.get_final_text()
    if api == "gemini":
        with gemini_client(broker) as client:
            if not stream:
                return client.models.generate_content(model="fast", contents="Hello").text
            return "".join(c.text or "" for c in client.models.generate_content_stream(model="fast", contents="Hello"))
    if api == "openai-responses":
        responses = openai.OpenAI(base_url=f"{broker.url}/llm/v1", **options).responses
        if not stream:
            return responses.create(model="fast", input="Hello").output_text
        with responses.stream(model="fast", input="Hello") as reply:
            return reply.get_final_response().output_text
    chat = openai.OpenAI(base_url=f"{broker.url}/llm/v1", **options).chat.completions
    reply = chat.create(model="fast", messages=HELLO, stream=stream)
    return "".join(c.choices[0].delta.content or "" for c in reply) if stream else reply.choices[0].message.content


@every_format
@pytest.mark.parametrize("stream", [False, True])
def test_the_ledger_equals_the_bill(start, provider, api, stream):
    provider.script = [says("Hello to you.", **USAGE)]
    broker = start(api=api, executors={})
    assert ask(broker, api, stream) == "Hello to you."
    [row] = ledger(broker)
    assert (row["basis"], row["input_tokens"], row["output_tokens"]) == ("metered", 973, 11)
    # Gemini has no cache writes, so those tokens are plain input there.
    assert Decimal(row["cost_usd"]) == Decimal("0.000218" if api == "gemini" else "0.0002355")
    [asked] = provider.asked
    assert asked.model == "scripted-1"
    assert API_KEY in str(asked.headers)
    assert broker.key("app") not in str(asked.headers)
    assert_nothing_held(broker)


@every_format
@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_reply_is_estimated_and_never_free(start, provider, api, stream):
    provider.script = [says("Hello to you.", drop_after=3)]
    broker = start(api=api, executors={})
    with pytest.raises((openai.APIError, anthropic.APIError, genai.errors.APIError), match="lost"):
        ask(broker, api, stream)
    [row] = ledger(broker)
    assert row["basis"] == "estimated"
    assert Decimal(row["cost_usd"]) >= billed(provider)
    assert_nothing_held(broker)


@both_formats
def test_a_refused_call_costs_nothing(start, provider, api):
    provider.script = [fails(400, f"bad key {API_KEY}")]
    broker = start(api=api)
    task = submit(broker)
    assert (task["status"], task["stop_reason"], task["cost_usd"]) == ("failed", "error", "0.00")
    assert "answered 400" in task["error"]
    assert API_KEY not in str(events_of(broker, task))
    assert_nothing_held(broker)


def test_a_wrong_provider_key_is_not_blamed_on_the_caller(broker, provider):
    provider.script = [fails(401, "Incorrect API key provided: sk-ab***yz")]
    with pytest.raises(openai.APIStatusError, match=r"424.*Check providers.scripted.api_key") as refused:
        ask(broker, "openai-chat", False)
    assert "sk-ab" not in str(refused.value)
    assert "Check providers.scripted.api_key" in submit(broker)["error"]
    assert ledger(broker, "model") == []


def test_half_an_emoji_does_not_cost_an_agent_its_call(broker, provider):
    body = rb'{"model": "fast", "messages": [{"role": "user", "content": "\ud83d\ude00 \\ud83d \ud83d"}]}'
    assert broker.client("app").post("/llm/v1/chat/completions", content=body).status_code == 200
    assert provider.asked[0].prompt == "\U0001f600 \\ud83d \ufffd"


def test_a_dead_provider_is_named_and_costs_nothing(start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        broker = start(providers={"scripted": {"api": "openai-chat", "base_url": url}})
        task = submit(broker)
    assert "'scripted' cannot be reached" in task["error"]
    assert total(ledger(broker)) == 0
    assert_nothing_held(broker)


@both_formats
def test_a_runaway_stops_at_or_under_its_limit(start, provider, api):
    provider.script = lambda asked: calls("search_files", {"text": str(asked.step)}, output_tokens=2000)
    broker = start(api=api)
    task = submit(broker, limits={"max_cost_usd": "0.05"})
    assert task["stop_reason"] == "max_cost"
    assert Decimal("0.04") < Decimal(task["cost_usd"]) == billed(provider) <= Decimal("0.05")


def test_steps_and_time_are_limited(broker, provider):
    provider.script = lambda asked: calls("search_files", {"text": str(asked.step)})
    assert submit(broker, limits={"max_steps": 3})["stop_reason"] == "max_steps"
    assert len(provider.served) == 3
    provider.script = [says("never", wait_for=threading.Event())]
    assert submit(broker, limits={"timeout_s": 0.2})["stop_reason"] == "timeout"
    assert_nothing_held(broker)


def test_parallel_calls_cannot_overspend_a_budget(start, provider):
    provider.script = [says("ok", output_tokens=60_000, delay_s=0.1)]
    broker = start(
        models={"fast": {"provider": "scripted", "price": PRICE, "max_output_tokens": 60_000}},
        budgets={"support": {"for": "team:support", "limit_usd": 1}},
    )
    client = broker.client("app")
    with ThreadPoolExecutor(20) as pool:
        body = {"model": "fast", "messages": HELLO}
        statuses = list(pool.map(lambda _: client.post("/llm/v1/chat/completions", json=body).status_code, range(20)))
    assert set(statuses) == {200, 402}
    assert Decimal("0.99") < total(ledger(broker)) == billed(provider) <= 1
    assert client.post("/v1/tasks", json={"input": "x"}).json()["code"] == "budget_exhausted"
    assert_nothing_held(broker)


def test_a_task_waits_for_a_shared_budget_and_goes_on_when_it_is_raised(start, provider):
    provider.script = [calls("search_files", {}, input_tokens=2500, output_tokens=1500), says("ok")]
    broker = start(budgets={"all": {"for": "*", "limit_usd": 0.011}})
    task = submit(broker)
    assert (task["status"], task["waiting_for"], task["waiting"]["budget"]) == ("waiting", "budget", "all")
    broker.stop()
    broker.config_path.write_text(broker.config_path.read_text().replace("0.011", "1"))
    broker.start()
    eventually(lambda: events_of(broker, task, "task.ended"))
    assert [served.asked.step for served in provider.served] == [0, 1]


def test_a_model_needs_an_allow_and_provider_side_tools_are_refused(start, provider):
    broker = start("p, other, call, model/fast, deny")
    body = {"model": "fast", "messages": HELLO}
    assert broker.client("other").post("/llm/v1/chat/completions", json=body).status_code == 403
    assert (
        broker.client("app").post("/llm/v1/chat/completions", json=body | {"web_search_options": {}}).status_code == 403
    )
    assert broker.client("app").post("/llm/v1/chat/completions", json=body | {"model": "slow"}).status_code == 404
    assert provider.asked == []


def test_a_caller_that_hangs_up_is_still_charged(broker, provider, monkeypatch):
    monkeypatch.setattr("broker.api.llm.CALL_GRACE_S", 0)
    provider.script = [says("0123456789", chunks=10, chunk_delay_s=0.2)]
    body = {"model": "fast", "messages": HELLO, "stream": True}
    with broker.client("app").stream("POST", "/llm/v1/chat/completions", json=body) as reply:
        next(line for line in reply.iter_lines() if '"content":"2"' in line)
    [row] = eventually(lambda: ledger(broker))
    assert (row["basis"], Decimal(row["cost_usd"]) > 0) == ("estimated", True)


@every_format
def test_each_piece_of_streamed_text_is_handed_over(start, provider, api):
    provider.script = [Turn("abcdef", [("read_file", {"path": "a"})])]
    broker, pieces = start(api=api, executors={}), []
    turns = {"gemini": {"contents": [{"parts": [{"text": "Hi"}]}]}, "openai-responses": {"input": "Hi"}}
    request = turns.get(api, {"messages": HELLO}) | {"stream": True}
    meter, scope = broker.services.meter, CallScope.of_caller(broker.services.runtime_ref, Caller("app"))
    answer = broker.run(
        meter.call(scope, ModelRequest(FORMATS[api], request | {"model": "fast"}), on_text=pieces.append)
    )
    assert pieces == ["ab", "cd", "ef"]
    assert "abcdef" in str(answer.body)
    assert "read_file" in str(answer.body)


def test_sdks_count_tokens_and_list_the_models_that_policy_allows(start, provider):
    apis = ["openai-responses", "anthropic", "gemini"]
    broker = start(
        "p, app, call, model/secret, deny",
        providers={api: provider.config(api) for api in apis},
        models={
            name: {"provider": api, "price": PRICE}
            for name, api in [*zip(apis, apis, strict=True), ("secret", apis[0])]
        },
        executors={},
    )
    gpt = openai.OpenAI(base_url=f"{broker.url}/llm/v1", api_key=broker.key("app"))
    claude, gemini = anthropic.Anthropic(base_url=f"{broker.url}/llm", api_key=broker.key("app")), gemini_client(broker)
    assert [model.id for client in (gpt, claude) for model in client.models.list()] == apis * 2
    assert [model.name for model in gemini.models.list()] == [f"models/{api}" for api in apis]
    assert gpt.responses.input_tokens.count(model=apis[0], input="Hello").input_tokens
    assert claude.messages.count_tokens(model="anthropic", messages=HELLO).input_tokens
    assert gemini.models.count_tokens(model="gemini", contents="Hello").total_tokens
    with pytest.raises(openai.PermissionDeniedError):
        gpt.responses.input_tokens.count(model="secret", input="Hello")
    assert (len(provider.counted), ledger(broker)) == (3, [])


def test_a_busy_provider_is_tried_again_when_it_says_and_billed_once(broker, provider, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr("broker.meter.send.asyncio", SimpleNamespace(sleep=sleep))
    turns = iter([fails(429, headers={"Retry-After": "7"}), fails(503), says("ok")])
    provider.script = lambda asked: next(turns)
    assert ask(broker, "openai-chat", stream=True) == "ok"
    assert waits[0] == 7
    assert 0.5 <= waits[1] <= 1
    assert total(ledger(broker)) == billed(provider)
    provider.script = [fails(429, headers={"Retry-After": "3600"})]
    refused = broker.client("app").post("/llm/v1/chat/completions", json={"model": "fast", "messages": HELLO})
    assert (refused.status_code, refused.headers["retry-after"], len(waits)) == (429, "3600", 2)
    assert_nothing_held(broker)


def test_fallback_models_are_tried_in_order_and_each_is_judged(start, provider):
    provider.script = lambda asked: (
        says("ok") if asked.model != "fast" else fails(400 if "bad" in asked.prompt else 529)
    )
    model = {"provider": "scripted", "price": PRICE}
    broker = start(
        "p, app, call, model/forbidden, deny",
        providers={"scripted": provider.config("openai-chat") | {"retries": 0}},
        models={"fast": model | {"fallbacks": ["forbidden", "spare"]}, "forbidden": model, "spare": model},
    )
    assert submit(broker, limits={"max_steps": 1})["output"] == "ok"
    assert submit(broker, "bad")["status"] == "failed"
    assert [asked.model for asked in provider.asked] == ["fast", "spare", "fast"]
    assert [row["model"] for row in ledger(broker, "model")] == ["spare"]
    assert_nothing_held(broker)


AGENT = """
import json, os, urllib.request as web
def post(path, header, body):
    request = web.Request(os.environ["ANTHROPIC_BASE_URL"] + path, json.dumps(body).encode())
    request.add_header(header, os.environ["BROKER_TOKEN"])
    return web.urlopen(request).read().decode()
hi, part = {"role": "user", "content": "Hi"}, {"parts": [{"text": "Hi"}]}
print(post("/v1/messages/count_tokens?beta=true", "x-api-key", {"model": "its-own-default", "messages": [hi]}))
print(post("/v1beta/models/its-own-default:streamGenerateContent?alt=sse", "x-goog-api-key", {"contents": [part]}))
"""


def test_a_task_token_counts_tokens_and_speaks_gemini(start, provider):
    need_sandbox()
    broker = start(
        providers={"scripted": provider.config("gemini") | {"api": ["anthropic", "gemini"]}},
        executors={"agent": {"adapter": "command", "command": ["python3", "-c", AGENT], "model": "fast"}},
    )
    task = submit(broker)
    assert "input_tokens" in task["output"]
    assert "STOP" in task["output"]
    assert (provider.counted[0]["model"], Decimal(task["cost_usd"])) == ("scripted-1", billed(provider))


def test_calls_go_through_the_environments_proxy(start, provider):
    behind = {"api": "openai-chat", "base_url": "http://models.invalid/v1"}
    broker = start(own_process=True, env={"http_proxy": provider.url, "no_proxy": ""}, providers={"scripted": behind})
    assert submit(broker)["output"] == "Done."
    assert provider.asked[0].headers["host"] == "models.invalid"
