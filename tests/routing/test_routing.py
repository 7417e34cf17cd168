import threading

import pytest

from benchmarks.routing_simulation import KINDS, best_fixed, cost_per_success, simulate
from broker.testing import fails, says
from broker.util import clock
from tests.support import PRICE, eventually, items, sql, submit


@pytest.fixture
def two(start, provider):
    def two(rules="", limits=None, **sections):
        return start(
            rules,
            providers={"scripted": provider.config("openai-chat") | {"retries": 0}},
            models={name: {"provider": "scripted", "price": PRICE} for name in "ab"},
            executors={name: {"adapter": "loop", "model": name, **(limits or {})} for name in "ab"},
            **sections,
        )

    return two


def test_routes_match_labels_and_data_and_a_preview_explains_without_running(two, provider):
    routes = [{"labels": {"tier": "gold"}, "executors": ["b"]}, {"data": ["Health"], "executors": ["b"]}]
    broker = two("p, *, call, model/a, deny, \"'customer' in task.data\"", routes=[*routes, {"executors": ["a", "b"]}])

    def preview(**request):
        return broker.client("app").post("/v1/routes/preview", json={"input": "x", **request}).json()

    assert [
        preview(**r)["route"][0]["executor"] for r in ({}, {"labels": {"tier": "gold"}}, {"data": ["HEALTH"]})
    ] == list("abb")
    route = preview(data=["customer"])["route"]
    assert [(step["executor"], step["verdict"]) for step in route] == [("a", "passed_over"), ("b", "chosen")]
    assert "model/a" in route[0]["reason"]
    assert (provider.asked, items(broker.client("app"), "/v1/tasks")) == ([], [])
    assert submit(broker, data=["customer"])["route"] == route
    assert preview(data=["customer"])["typical_cost_usd"] == "0.0002"


def test_a_failing_executor_goes_last_until_a_probe_works(two, provider, monkeypatch):
    provider.script = lambda asked: fails(500) if asked.model == "a" else says("ok")
    broker = two()
    assert [submit(broker)["attempt"] for _ in range(5)] == [2, 2, 2, 1, 1]
    assert [executor["health"] for executor in items(broker.client("app"), "/v1/executors")] == ["unhealthy", "healthy"]
    provider.script = [says("ok")]
    later = clock.now_ms() + 31_000
    monkeypatch.setattr(clock, "now_ms", lambda: later)
    assert [submit(broker)["executor"] for _ in range(2)] == ["a", "a"]


def test_a_full_executor_is_passed_over_and_never_overfilled(two, provider):
    release = threading.Event()
    provider.script = [says("ok", wait_for=release)]
    broker = two(limits={"max_running": 1})
    for running in (1, 2):
        submit(broker, wait=0)
        eventually(lambda running=running: len(provider.asked) == running)
    third = submit(broker, wait=0.3)
    assert [asked.model for asked in provider.asked] == ["a", "b"]
    assert "no free slot" in third["route"][0]["reason"]
    release.set()
    eventually(lambda: len(provider.asked) == 3)


def test_routing_learns_only_from_a_playbooks_own_checks(two, provider, tmp_path):
    (tmp_path / "broker0/config/playbooks").mkdir(parents=True)
    (tmp_path / "broker0/config/playbooks/greet.md").write_text("---\nchecks: [{contains: b}]\nrepairs: 0\n---\nGreet.")
    provider.script = lambda asked: says(asked.model)
    broker = two(routes=[{"executors": ["a", "b"], "strategy": "cheapest_success"}])
    broker.services.router.chance.seed(1)
    submit(broker, checks=[{"contains": "b"}])
    for meddling in ({"checks": [{"contains": "z"}]}, {"executor": "a"}, {"limits": {"max_steps": 1}}):
        submit(broker, kind="greet", **meddling)
    assert sql(broker, "SELECT * FROM track_records") == []
    attempts = [submit(broker, kind="greet")["attempt"] for _ in range(15)]
    assert (attempts[0], attempts[-8:]) == (2, [1] * 8)


@pytest.mark.parametrize("kind", KINDS)
async def test_the_simulation_comes_within_a_tenth_of_the_best_fixed_order(tmp_path, kind):
    field = KINDS[kind]
    orders = await simulate(tmp_path, 7, kind, 500, lambda _: field)
    assert cost_per_success(field, orders) <= 1.1 * best_fixed(field)


async def test_the_simulation_recovers_when_the_best_executor_degrades_and_when_it_mends(tmp_path):
    good = KINDS["research"] | {"medium": (0.20, 0.9)}
    bad = KINDS["research"] | {"medium": (0.20, 0.1)}
    orders = await simulate(tmp_path, 7, "research", 2000, lambda number: bad if 500 <= number < 1000 else good)
    assert cost_per_success(bad, orders[550:1000]) <= 1.1 * best_fixed(bad)
    assert cost_per_success(good, orders[1500:]) <= 1.1 * best_fixed(good)
