import httpx2
import pytest

from broker.testing.conformance import assert_conforms
from tests.support import agents, billed, ended, events_of, eventually, ledger, submit, total


@pytest.fixture(scope="module")
def url():
    with agents.served("a2a_agent.py") as url:
        yield url


def entry(url, path="/streamed", **settings):
    return {"adapter": "a2a", "url": url + path, "cost_usd": "0.05", **settings}


def test_it_conforms(url):
    assert assert_conforms(entry(url)) == ["answers", "needs delegate", "is charged"]


@pytest.mark.parametrize("path", ["/streamed", "/polled"])
def test_answers_failures_and_questions(start, url, path):
    broker = start(executors={"remote": entry(url, path)})
    assert "out of order" in submit(broker, "fail")["error"]
    task = submit(broker, "ask")
    assert (task["waiting_for"], task["waiting"]["question"]) == ("input", "Which colour?")
    broker.stop()
    broker.start()
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "red"})
    task = ended(broker, task)
    assert (task["output"], task["cost_usd"]) == ("echo: you chose red", "0.05")


def test_progress_is_relayed_and_a_cancel_reaches_the_agent(start, url):
    broker = start(executors={"remote": entry(url)})
    task = submit(broker, "hang", wait=0)
    assert eventually(lambda: events_of(broker, task, "agent.progress"))[0]["data"] == {"text": "half way"}
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").json()["status"] == "cancelled"
    assert len(httpx2.get(f"{url}/cancelled", trust_env=False).json()) == 1


def test_a_shared_token_puts_its_model_calls_on_the_task(start, url, provider):
    broker = start(executors={"remote": entry(url, share_token=True, model="fast")})
    agents.restart_with_public_url(broker)
    task = submit(broker, "meter")
    assert task["output"] == "echo: Done."
    assert total(ledger(broker, "model", task=task["id"])) == billed(provider) > 0


def test_an_agent_with_no_card_costs_nothing(start, url):
    task = submit(start(executors={"remote": entry(url, "/nothing")}))
    assert "cannot be reached" in task["error"] and task["cost_usd"] == "0.00"


def test_a_cancel_reaches_an_agent_that_waits_for_an_answer(start, url):
    def cancelled():
        return httpx2.get(f"{url}/cancelled", trust_env=False).json()

    broker, before = start(executors={"remote": entry(url)}), cancelled()
    task = submit(broker, "ask")
    broker.stop()
    broker.start()
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").json()["status"] == "cancelled"
    remote_id = events_of(broker, task, "attempt.checkpoint")[-1]["data"]["ids"]["taskId"]
    assert eventually(lambda: cancelled()[len(before) :]) == [remote_id]
