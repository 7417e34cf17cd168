"""A provider's rate limit makes a task wait, and an estimate shows as one."""

from datetime import datetime

import pytest

from broker.cli.following import describe_ending
from broker.testing import calls, out_of_credit, rate_limited, says
from broker.util import clock
from tests.support import events_of, eventually, ledger, need_sandbox, submit

AGENT = """
import json, os, urllib.request as web
body = {"model": "fast", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
request = web.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", json.dumps(body).encode())
request.add_header("x-api-key", os.environ["BROKER_TOKEN"])
print(json.load(web.urlopen(request))["content"][0]["text"])
"""


def without_retries(provider, api):
    return {"scripted": provider.config(api) | {"retries": 0}}


def ended(broker, task):
    eventually(lambda: events_of(broker, task, "task.ended"))
    return broker.client("app").get(f"/v1/tasks/{task['id']}").json()


@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])
def test_a_task_is_parked_until_the_stated_time(start, provider, monkeypatch, api):
    turns = iter([calls("search_files", {"text": "x"}), rate_limited(50), says("ok")])
    provider.script = lambda asked: next(turns)
    broker, real_now_ms = start(api=api), clock.now_ms
    task = submit(broker, limits={"max_steps": 2})
    assert (task["status"], task["waiting_for"]) == ("waiting", "rate_limit"), task["error"]
    assert 0 < clock.to_ms(datetime.fromisoformat(task["waiting"]["until"])) - clock.now_ms() <= 50_000
    monkeypatch.setattr(clock, "now_ms", lambda: real_now_ms() + 50_000)
    assert ended(broker, task)["output"] == "ok"
    assert [asked.step for asked in provider.asked] == [0, 1, 1]


@pytest.mark.parametrize("turn", [rate_limited(1), rate_limited(3600), rate_limited(), out_of_credit()])
def test_a_task_does_not_wait_for_ever(start, provider, turn):
    provider.script = [turn]
    broker = start(providers=without_retries(provider, "openai-chat"), max_wait_s=2)
    task = ended(broker, submit(broker))
    assert (task["status"], "answered 429" in task["error"]) == ("failed", True)


def test_an_executor_that_cannot_resume_waits_alive(start, provider):
    need_sandbox()
    turns = iter([rate_limited(1), says("ok")])
    provider.script = lambda asked: next(turns)
    agent = {"adapter": "command", "command": ["python3", "-c", AGENT], "model": "fast"}
    broker = start(providers=without_retries(provider, "anthropic"), executors={"agent": agent})
    task = submit(broker)
    assert (task["status"], task["output"].strip(), task["steps"]) == ("succeeded", "ok", 1)
    assert events_of(broker, task, "task.waiting") == []


def test_a_task_shows_the_part_of_its_cost_that_is_estimated(broker, provider):
    turns = iter([calls("search_files", {"text": "x"}, reply_fields={"usage": {}}), says("ok")])
    provider.script = lambda asked: next(turns)
    task = submit(broker)
    [estimate] = [row["cost_usd"] for row in ledger(broker, "model") if row["basis"] == "estimated"]
    assert task["estimated_usd"] == estimate != task["cost_usd"]
    assert f"${estimate} of it estimated" in describe_ending(task)
    assert broker.client("admin").get("/v1/spend/tasks").json()["items"][0]["estimated_usd"] == estimate
