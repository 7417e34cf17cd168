"""Keys, work on someone's behalf, and data classes."""

import json

from broker.testing import calls, fails, says
from broker.util import clock
from tests.cli.test_cli import broker_command
from tests.support import PRICE, items, sql, submit
from tests.support.agents import MCP_COMMAND

DAY_S = 86_400


def bearing(key):
    return {"Authorization": f"Bearer {key['key']}"}


def works(broker, key):
    return broker.client("admin").get("/v1/me", headers=bearing(key)).status_code == 200


def test_a_key_expires_and_a_rotated_one_overlaps_for_its_grace(broker, monkeypatch):
    admin, now = broker.client("admin"), clock.now_ms
    old = admin.post("/v1/keys", json={"principal": "app", "expires_in_s": DAY_S}).json()
    new = admin.post(f"/v1/keys/{old['id']}/rotate", json={"grace_s": 600}).json()
    for later_s, expected in ((0, [True, True]), (601, [False, True]), (DAY_S + 1, [False, False])):
        monkeypatch.setattr(clock, "now_ms", lambda later_s=later_s: now() + later_s * 1000)
        assert [works(broker, key) for key in (old, new)] == expected
    listed = items(admin, "/v1/keys", principal="app", limit=1)
    assert [(key["status"], bool(key["last_used_at"])) for key in listed] == [("expired", True)] * 2
    assert old["key"] not in json.dumps(listed)
    assert admin.post("/v1/keys", json={"principal": "Role:admin"}).status_code == 422


def test_revoking_a_key_stops_its_requests_and_its_open_stream(start, monkeypatch):
    monkeypatch.setattr("broker.services.tasks.RECHECK_S", 0.02)
    broker = start("p, *, submit, kind/*, ask")
    admin, task = broker.client("admin"), submit(broker)
    key = admin.post("/v1/keys", json={"principal": "app"}).json()
    headers = bearing(key) | {"Accept": "text/event-stream"}
    with admin.stream("GET", f"/v1/tasks/{task['id']}/events", headers=headers) as stream:
        assert admin.post(f"/v1/keys/{key['id']}/revoke").json()["status"] == "revoked"
        assert not works(broker, key)
        assert b"task.ended" not in stream.read()
    assert admin.post(f"/v1/keys/{key['id']}/rotate", json={}).status_code == 409


def test_the_command_makes_and_rotates_keys_beside_a_running_server(broker):
    def keys(*args):
        return json.loads(broker_command("keys", *args, "--json", "--config", broker.config_path).stdout)

    old = keys("create", "app", "--expires-in", "90d")
    assert works(broker, old)
    new = keys("rotate", old["id"], "--grace", "0s")
    assert (works(broker, old), works(broker, new), new["expires_at"] > old["expires_at"]) == (False, True, True)


def test_work_on_someones_behalf_gets_what_both_may_do_and_is_theirs_to_read(start, provider):
    rules = "p, app, impersonate, *, allow\ng, ann, team:support\np, ann, call, tool/read_file, deny\n"
    broker = start(rules + "p, ann, call, tool/write_file, allow\np, app, call, tool/write_file, deny\n")
    provider.script = [calls("read_file", {"path": "a"}), calls("write_file", {"path": "a", "content": ""}), says("ok")]
    task = submit(broker, on_behalf_of="ann", files={"a": "text"})
    reading, writing = provider.asked[-1].tool_results
    assert "not allow ann to call" in reading
    assert "not allow app to call" in writing
    assert [found["id"] for found in items(broker.client("ann"), "/v1/tasks")] == [task["id"]]
    assert [broker.client(who).get(f"/v1/tasks/{task['id']}").status_code for who in ("ann", "other")] == [200, 404]
    for who, person, status in (("other", "ann", 403), ("app", "stranger", 403), ("app", "role:admin", 422)):
        assert broker.client(who).post("/v1/tasks", json={"input": "x", "on_behalf_of": person}).status_code == status


def test_work_on_someones_behalf_counts_once_against_each_of_their_budgets(start):
    budgets = {
        "team": {"for": "team:support", "limit_usd": 5},
        "people": {"for": "*", "each": "principal", "limit_usd": 5},
        "spent": {"for": "bob", "limit_usd": 0},
    }
    broker = start("p, app, impersonate, *, allow\ng, ann, team:support\ng, bob, team:support", budgets=budgets)
    assert broker.client("app").post("/v1/tasks", json={"input": "x", "on_behalf_of": "bob"}).status_code == 402
    submit(broker, on_behalf_of="ann")
    charged = sql(broker, "SELECT budget, member, spent FROM balances WHERE budget IS NOT NULL AND spent > 0")
    assert sorted((row["budget"], row["member"]) for row in charged) == [
        ("people", "ann"),
        ("people", "app"),
        ("team", ""),
    ]
    assert len({row["spent"] for row in charged}) == 1


def test_one_rule_keeps_a_data_class_off_a_provider(start, provider):
    broker = start(
        "p, *, call, model/*, deny, 'customer' in task.data && model.provider == 'cloud'\ng, other, data:customer",
        providers={name: provider.config("openai-chat") for name in ("cloud", "local")},
        models={name: {"provider": name, "price": PRICE} for name in ("cloud", "local")},
        executors={name: {"adapter": "loop", "model": name} for name in ("cloud", "local")},
    )
    assert submit(broker)["executor"] == "cloud"
    for task in (submit(broker, data=["customer"]), submit(broker, by="other")):
        assert (task["executor"], task["data"]) == ("local", ["customer"])
    direct = {"model": "cloud", "messages": [{"role": "user", "content": "x"}]}
    assert broker.client("other").post("/llm/v1/chat/completions", json=direct).status_code == 403
    assert [asked.model for asked in provider.asked] == ["cloud", "local", "local"]


def test_that_rule_also_binds_fallbacks_and_graders(start, provider):
    provider.script = lambda asked: fails(503, headers={"retry-after": "0"}) if "Break." in asked.prompt else says("ok")
    models = {name: {"provider": name, "price": PRICE} for name in ("local", "cloud")}
    models["local"]["fallbacks"] = ["cloud"]
    broker = start(
        "p, *, call, model/*, deny, 'customer' in task.data && model.provider == 'cloud'",
        providers={name: provider.config("openai-chat") for name in models},
        models=models,
        executors={name: {"adapter": "loop", "model": name} for name in models},
        checks={"grader": "cloud"},
    )
    for request in ({"input": "Fine.", "checks": [{"rubric": "It is polite."}]}, {"input": "Break."}):
        for data, reaches_cloud in (([], True), (["customer"], False)):
            provider.asked.clear()
            broker.client("app").post("/v1/tasks?wait=60", json=request | {"data": data})
            assert ("cloud" in {asked.model for asked in provider.asked}) is reaches_cloud


def test_a_connector_cannot_bring_data_to_an_executor_that_may_not_have_it(start, provider):
    broker = start(
        "p, *, run, executor/outside, deny, 'customer' in task.data",
        connectors={"crm": {"command": MCP_COMMAND, "data": ["customer"]}},
        executors={name: {"adapter": "loop", "model": "fast"} for name in ("inside", "outside")},
    )
    provider.script = [calls("crm.run", {"prompt": "x"}), says("ok")]
    assert submit(broker, executor="inside")["data"] == ["customer"]
    assert submit(broker, executor="outside")["data"] == []
    assert "executor/outside" in provider.asked[-1].tool_results[0]
