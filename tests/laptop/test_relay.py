import threading

import httpx2
import pytest

from broker.laptop.credentials import Credentials
from broker.laptop.relay import Relay
from broker.testing import says
from tests.support import eventually, hanging_up, ledger

CHAT = {"model": "fast", "max_tokens": 300, "messages": [{"role": "user", "content": "x"}]}


@pytest.fixture
def relay(broker):
    with Relay(Credentials(broker.url, broker.key("app")), dict) as relay:
        yield relay


@pytest.fixture
def agent(relay):
    with httpx2.Client(base_url=relay.url, headers={"x-api-key": relay.key}, trust_env=False) as client:
        yield client


def test_its_key_opens_only_models_and_connectors(agent, broker, provider):
    provider.script = [says("Red.")]
    assert "Red." in agent.post("/llm/v1/chat/completions", json=CHAT).text
    assert agent.get("/v1/me").status_code == 404
    assert agent.get("/llm/v1/models", headers={"x-api-key": "another"}).status_code == 401
    broker.stop()
    assert "No answer from" in agent.get("/llm/v1/models").json()["error"]["message"]


def test_calls_share_a_connection_that_outlives_a_restart(agent, broker, relay, monkeypatch):
    transport, opened = relay.credentials.transport, []
    monkeypatch.setattr(transport, "_new", lambda new=transport._new: opened.append(1) or new())
    for streamed in (False, True, False):
        agent.post("/llm/v1/chat/completions", json=CHAT | {"stream": streamed}).raise_for_status()
        eventually(lambda: transport._idle)
    assert len(opened) == 1
    broker.stop()
    broker.start()
    assert agent.get("/llm/v1/models").is_success


def test_an_agent_that_hangs_up_ends_the_call(agent, broker, provider):
    provider.script = [says("Red, red, red.", chunk_delay_s=60)]
    with hanging_up(agent, "/llm/v1/chat/completions", CHAT | {"stream": True}):
        eventually(lambda: provider.served)
    assert eventually(lambda: ledger(broker, "model"), 30)[0]["basis"] == "estimated"


def test_closing_it_leaves_no_thread_behind():
    before = set(threading.enumerate())
    with Relay(Credentials("https://broker.test", "key"), dict):
        [serving] = set(threading.enumerate()) - before
    assert not serving.is_alive()
