import socket
from decimal import Decimal

import openai
import pytest

from tests.support import PRICE, assert_nothing_held, ledger, total

MODELS = {"vectors": {"provider": "scripted", "name": "text-embedding-3-small"}}


def embed(broker, **fields):
    return broker.client("app").post("/llm/v1/embeddings", json={"model": "vectors", "input": "Hello"} | fields)


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_the_sdk_gets_the_providers_vectors_at_the_list_price(start, provider, api):
    broker = start(api=api, models=MODELS, executors={})
    key = broker.client("app").headers["authorization"].removeprefix("Bearer ")
    ours = openai.OpenAI(base_url=f"{broker.url}/llm/v1", api_key=key).embeddings
    theirs = openai.OpenAI(base_url=f"{provider.url}/v1", api_key=provider.api_key).embeddings
    tokens = 0
    for given in "Hello", ["One", "and two"], [1, 2, 3], [[1], [2, 3]]:
        answer = ours.create(model="vectors", input=given, dimensions=4)
        assert answer == theirs.create(model="text-embedding-3-small", input=given, dimensions=4)
        tokens += answer.usage.prompt_tokens
    rows = ledger(broker)
    assert (total(rows), {row["basis"] for row in rows}) == (tokens * Decimal("0.02") / 10**6, {"metered"})
    assert "broker-output-cap" not in embed(broker).headers
    assert_nothing_held(broker)


def test_a_batch_is_held_whole_although_it_is_larger_than_the_context(start, provider):
    budgets = {"all": {"for": "*", "limit_usd": "0.001", "per": "month"}}
    broker = start(models=MODELS, executors={}, budgets=budgets)
    assert (embed(broker, input=["word " * 1000] * 100).status_code, provider.embedded) == (402, [])
    assert embed(broker, input=["word " * 1000] * 5).status_code == 200


def test_what_cannot_be_served_is_refused_before_it_is_sent(start, provider):
    providers = {"scripted": provider.config("openai-chat"), "other": provider.config("anthropic")}
    models = MODELS | {name: {"provider": at, "price": PRICE} for name, at in (("no", "scripted"), ("claude", "other"))}
    broker = start("p, *, call, model/no, deny\n", providers=providers, models=models, executors={})
    wrong = [{"model": "claude"}, {"input": []}, {"input": [{"image": "x"}]}, {"input": None}, {"stream": True}]
    assert [embed(broker, **fields).status_code for fields in ({"model": "no"}, *wrong)] == [403] + [400] * 5
    assert (provider.embedded, ledger(broker)) == ([], [])


def test_an_outage_never_gives_another_models_vectors(start, provider, monkeypatch):
    monkeypatch.setattr("broker.meter.send.FIRST_RETRY_S", 0)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        down = provider.config("openai-chat") | {"base_url": f"http://127.0.0.1:{refusing.getsockname()[1]}/v1"}
        models = {"vectors": {"provider": "down", "price": PRICE, "fallbacks": ["spare"]}, "spare": MODELS["vectors"]}
        broker = start(
            providers={"scripted": provider.config("openai-chat"), "down": down}, models=models, executors={}
        )
        assert (embed(broker).status_code, provider.embedded) == (502, [])
    assert embed(broker, model="spare").status_code == 200


def test_an_unknown_route_says_that_it_is_not_served(start):
    client = start().client("app")
    answer = client.post("/llm/v1/images/generations", json={})
    assert answer.status_code == 404
    assert "does not serve POST /llm/v1/images/generations" in answer.json()["error"]["message"]
    assert client.get("/llm/v1/files", headers={"anthropic-version": "2023-06-01"}).json()["type"] == "error"
