"""A model with several deployments."""

from collections import Counter
from dataclasses import replace

import pytest

from broker.testing import fails, says
from tests.support import PRICE, assert_nothing_held, billed, ledger, submit, total

NOT_IN_A = 'p, *, call, model/*, deny, model.provider == "a"\n'


@pytest.fixture
def served(start, provider, monkeypatch):
    """Each deployment has its provider's name, so that the script can tell them apart."""
    monkeypatch.setattr("broker.meter.send.FIRST_RETRY_S", 0)

    def served(rules="", api="openai-chat", weights=(1, 1), **others):
        providers = {name: provider.config(api) for name in "ab"} | others
        deployments = [{"provider": n, "name": n, "weight": weight} for n, weight in zip("ab", weights, strict=True)]
        models = {"fast": {"deployments": deployments, "price": PRICE, "aliases": ["gpt-*"]}}
        return start(rules, providers=providers, models=models)

    return served


def chat(broker, *texts, **fields):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return broker.client("app").post("/llm/v1/chat/completions", json={"model": "fast", "messages": turns} | fields)


def asked_of(provider):
    names, provider.asked = "".join(asked.model for asked in provider.asked), []
    return names


def throttled(seconds):
    return replace(fails(429, "Slow down."), headers={"retry-after": str(seconds)})


def test_conversations_are_shared_by_weight_and_each_stays_where_it_began(served, provider):
    broker = served(weights=(3, 1))
    for n in range(80):
        chat(broker, f"Question {n}")
    first = asked_of(provider)
    for n in range(80):
        chat(broker, [{"type": "text", "text": f"Question {n}", "cache_control": {"type": "ephemeral"}}], "So.", "And?")
    assert asked_of(provider) == first
    assert 50 <= first.count("a") <= 70
    assert Counter(first * 2) == Counter(
        row["provider"] for row in broker.client("app").get("/v1/ledger?limit=200").json()["items"]
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "failure", [throttled(20), fails(503, "Down."), fails(401, "No."), fails(503, "", inside_200=True)]
)
def test_a_failing_deployment_is_left_at_once_and_cools_down(served, provider, failure, stream):
    provider.script = lambda asked: failure if asked.model == "a" else says("Fine.")
    broker = served(weights=(1, 0))
    assert [chat(broker, f"Question {n}", stream=stream).status_code for n in range(3)] == [200] * 3
    assert asked_of(provider) == "abbb"
    assert total(ledger(broker)) == billed(provider)
    assert_nothing_held(broker)


@pytest.mark.parametrize(("weight", "then"), [(0.001, "ba"), (0, "aa")])
def test_a_conversation_that_has_moved_stays_unless_it_is_on_a_standby(served, provider, weight, then):
    provider.script = lambda asked: throttled(0) if asked.model == "a" else says("Fine.")
    broker = served(weights=(1000, weight))
    chat(broker, "Hello")
    assert asked_of(provider) == "ab"
    provider.script = [says("Fine.")]
    chat(broker, "Hello", "Hi.", "More")
    chat(broker, "Another")
    assert asked_of(provider) == then


def test_when_all_are_throttled_none_is_called_before_its_time(served, provider):
    provider.script = lambda asked: throttled(300 if asked.model == "a" else 100)
    broker = served(weights=(1, 0))
    for refused in chat(broker, "One"), chat(broker, "Two"):
        assert refused.status_code == 429
        assert 60 < int(refused.headers["retry-after"]) <= 100
    assert asked_of(provider) == "ab"


def test_an_outage_of_all_is_retried_and_a_bad_request_is_not(served, provider):
    broker = served(weights=(1, 0))
    for status, tried in (400, "a"), (503, "ababab"):
        provider.script = [fails(status, "No.")]
        assert (chat(broker, "Hello").status_code, asked_of(provider)) == (status, tried)


def test_failover_crosses_formats(served, provider):
    provider.script = lambda asked: fails(503, "Down.") if asked.model == "a" else says("From b.")
    broker = served(weights=(1, 0), b=provider.config("anthropic"))
    assert chat(broker, "Hello").json()["choices"][0]["message"]["content"] == "From b."


def test_a_rule_removes_a_deployment_from_calls_tasks_and_lists(served, provider):
    broker = served(NOT_IN_A, weights=(1, 0))
    assert chat(broker, "Hello", model="gpt-5").status_code == 200
    assert submit(broker)["status"] == "succeeded"
    assert [(m["id"], m["owned_by"]) for m in broker.client("app").get("/llm/v1/models").json()["data"]] == [
        ("fast", "b")
    ]
    provider.script = [fails(503, "Down.")]
    assert (chat(broker, "Hello").status_code, set(asked_of(provider))) == (503, {"b"})


def test_a_rule_that_removes_all_refuses_the_call(served, provider):
    broker = served(NOT_IN_A + NOT_IN_A.replace('"a"', '"b"'))
    assert (chat(broker, "Hello").status_code, provider.asked) == (403, [])
    assert broker.client("app").get("/llm/v1/models").json()["data"] == []


def test_a_stored_response_is_continued_where_it_is_stored(served, provider):
    client, previous = served(api="openai-responses").client("app"), {}
    for n in range(10):
        answer = client.post("/llm/v1/responses", json={"model": "fast", "input": f"Turn {n}"} | previous)
        previous = {"previous_response_id": answer.json()["id"]}
    assert asked_of(provider) in ("a" * 10, "b" * 10)


@pytest.mark.parametrize("status", [401, 503])
def test_no_other_deployment_adds_to_half_an_answer(served, provider, status):
    provider.script = [fails(status, "Broke.", inside_200=True, text="Half an ans", chunk_delay_s=0.02)]
    assert "[DONE]" not in chat(served(weights=(1, 0)), "Hello", stream=True).text
    assert asked_of(provider) == "a"


@pytest.mark.parametrize(
    ("denied", "effect", "status"), [("a", "allow", 200), ("b", "allow", 200), ("ab", "deny", 403)]
)
def test_explain_agrees_with_the_meter_on_a_model_with_several_deployments(served, denied, effect, status):
    broker = served("".join(f'p, *, call, model/*, deny, model.provider == "{name}"\n' for name in denied))
    question = {"principal": "app", "action": "call", "object": "model/fast"}
    assert broker.client("admin").post("/v1/policy/explain", json=question).json()["effect"] == effect
    assert chat(broker, "Hello").status_code == status
