import threading
from concurrent.futures import ThreadPoolExecutor

from broker.testing import says
from broker.util import clock
from tests.support import ended, submit

SALES = "p, team:sales, *, *, allow\ng, seller, team:sales\n"


def post(broker, who="app", **headers):
    return broker.client(who).post("/v1/tasks", json={"input": "x"}, headers=headers)


def test_a_burst_gets_exactly_its_allowance_which_refills_and_outlasts_a_restart(start, monkeypatch):
    broker = start(SALES, rate_limits={"teams": {"for": "*", "each": "team", "tasks_per_minute": 3}})
    frozen = clock.now_ms()
    monkeypatch.setattr(clock, "now_ms", lambda: frozen)
    assert post(broker, **{"Idempotency-Key": "first"}).status_code == 201
    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(lambda _: post(broker).status_code, range(8))) == [201] * 2 + [429] * 6
    broker.stop()
    broker.start()
    refused = post(broker, "other")
    assert (refused.json()["code"], refused.headers["retry-after"]) == ("rate_limited", "20")
    assert post(broker, **{"Idempotency-Key": "first"}).status_code == 201
    assert post(broker, "seller").status_code == 201
    monkeypatch.setattr(clock, "now_ms", lambda: frozen + 20_000)
    assert [post(broker).status_code for _ in range(2)] == [201, 429]


def test_direct_model_calls_count_as_requests(start, provider):
    broker = start(rate_limits={"apps": {"for": "team:support", "each": "principal", "requests_per_minute": 1}})
    body = {"model": "fast", "messages": [{"role": "user", "content": "x"}]}
    replies = [broker.client(who).post("/llm/v1/chat/completions", json=body) for who in ("app", "app", "other")]
    assert [reply.status_code for reply in replies] == [200, 429, 200]
    assert int(replies[1].headers["retry-after"]) > 0
    assert len(provider.asked) == 2


def test_a_concurrency_limit_counts_working_tasks_but_not_waiting_ones(start, provider):
    provider.script = [says("ok", wait_for=(go := threading.Event()))]
    broker = start("p, *, submit, kind/held, ask", rate_limits={"one": {"for": "team:support", "concurrent_tasks": 1}})
    submit(broker, kind="held")
    working = submit(broker, wait=0)
    refused = post(broker, "other")
    assert (refused.status_code, refused.json()["code"]) == (429, "too_many_tasks")
    go.set()
    ended(broker, working)
    assert post(broker, "other").status_code == 201


def test_one_teams_burst_does_not_starve_another(start, provider):
    provider.script = [says("ok", wait_for=(go := threading.Event()))]
    broker = start(SALES, max_running_tasks=1)
    burst = [submit(broker, f"support {n}", wait=0) for n in range(10)]
    for n in range(2):
        submit(broker, f"sales {n}", by="seller", wait=0)
    go.set()
    ended(broker, burst[-1])
    order = [" ".join(asked.prompt.split()[-2:]) for asked in provider.asked]
    assert order[:6] == ["support 0", "support 1", "sales 0", "support 2", "sales 1", "support 3"]
    assert len(order) == 12
