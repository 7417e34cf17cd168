"""What a budget says of itself, and changing it on the spot."""

import json
from datetime import UTC, datetime
from decimal import Decimal

from broker.testing import calls, says
from broker.util import clock
from tests.support import ended, eventually, items, submit
from tests.support.receiver import Receiver

ALL = {"all": {"for": "*", "limit_usd": 500}}
CHAT = {"model": "fast", "messages": [{"role": "user", "content": "x" * 2000}]}


def budgets(broker, by="admin"):
    return {budget["name"]: budget for budget in items(broker.client(by), "/v1/budgets")}


def top_up(broker, name="all", key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return broker.client("admin").post(f"/v1/budgets/{name}/top-ups", json=body, headers=headers)


def test_a_budget_that_has_stopped_a_task_is_used_up_until_it_gets_what_it_needs(start, provider, monkeypatch):
    monkeypatch.setattr("broker.notifications.budgets.PAUSE_S", 0.3)
    provider.script = [calls("search_files", {"pattern": "a"}, input_tokens=199_900, output_tokens=0), says("ok")]
    with Receiver() as slack:
        target = {"url": slack.url, "format": "slack", "topics": ["budget.threshold"], "budget_percents": [100]}
        broker = start(budgets={"all": {"for": "*", "limit_usd": 0.2, "per": "total"}}, notifications={"ops": target})
        task = submit(broker)
        [alert] = eventually(lambda: slack.messages)
    budget = budgets(broker)["all"]
    assert (budget["status"], budget["remaining_usd"], budget["waiting_tasks"]) == ("used_up", "0.0001", 1)
    assert budget["waiting"][0]["task_id"] == task["id"]
    assert Decimal(budget["needed_usd"]) == Decimal(task["waiting"]["needed_usd"]) - Decimal("0.0001")
    assert "is used up" in alert["text"] and f"at least ${budget['needed_usd']} more" in alert["text"]
    [refusal] = items(broker.client("admin"), "/v1/audit", effect="deny")
    assert refusal["summary"].startswith("app was refused for lack of money. Budget 'all' has $0.0001 left")
    assert refusal["task_id"] == task["id"]
    assert top_up(broker, amount_usd=budget["needed_usd"]).json()["status"] == "on_track"
    assert ended(broker, task)["status"] == "succeeded"


def test_a_refused_call_or_submission_shows_as_used_up_too(start):
    broker = start(budgets={"people": {"for": "*", "each": "principal", "limit_usd": 0.0001}})
    assert broker.client("app").post("/llm/v1/chat/completions", json=CHAT).status_code == 402
    assert broker.client("other").post("/v1/tasks", json={"input": "x"}).status_code == 402
    shares = items(broker.client("admin"), "/v1/budgets")
    assert [(share["principal"], share["status"]) for share in shares] == [("app", "used_up"), ("other", "used_up")]
    assert [row["principal"] for row in items(broker.client("admin"), "/v1/audit", type="budget")] == ["other", "app"]


def test_without_read_spend_a_shared_budget_says_only_whether_it_has_room(start):
    own = {"people": {"for": "*", "each": "principal", "limit_usd": 5}, "mine": {"for": "app", "limit_usd": 5}}
    broker = start(budgets=ALL | own)
    submit(broker, by="other")
    top_up(broker, amount_usd=7, reason="Private.")
    seen = budgets(broker, "app")
    assert {name: value for name, value in seen["all"].items() if name.endswith("_usd") and value} == {}
    assert (seen["all"]["status"], seen["all"]["top_ups"]) == ("has_room", [])
    assert (seen["people"]["principal"], seen["people"]["spent_usd"], seen["mine"]["limit_usd"]) == (
        "app",
        "0.00",
        "5.00",
    )
    assert budgets(broker, "finance")["all"]["limit_usd"] == "507.00"


def test_a_budget_that_covers_nobody_and_a_refused_edit_bring_warnings(start):
    subjects = {
        "bare": "support",
        "unknown": "marketing",
        "misspelt": "team:suport",
        "fine": "team:support",
        "own": "app",
    }
    broker = start(budgets={name: {"for": subject, "limit_usd": 1} for name, subject in subjects.items()})
    warnings = {name: budget["warning"] for name, budget in budgets(broker, "finance").items() if budget["warning"]}
    assert warnings == {
        "bare": "It covers only a principal called support. Did you mean team:support?",
        "unknown": "It covers nobody yet: no key, sign-in or role has the name marketing.",
        "misspelt": "It covers nobody, since nobody holds team:suport. Did you mean 'team:support'?",
    }
    admin, finance = broker.client("admin"), broker.client("finance")
    broker.config_path.write_text(json.dumps(json.loads(broker.config_path.read_text()) | {"budget": {}}))
    assert "budget: unknown key" in eventually(lambda: admin.get("/v1/budgets").json()["warnings"])[0]
    assert finance.get("/v1/budgets").json()["warnings"][0].endswith("An admin can see why.")


def test_a_budget_renews_on_a_day_of_its_own_time_zone(start, monkeypatch):
    monkeypatch.setattr(clock, "now_ms", lambda: clock.to_ms(datetime(2027, 1, 4, tzinfo=UTC)))
    broker = start(budgets={"all": ALL["all"] | {"timezone": "Europe/Berlin"}})
    assert budgets(broker)["all"]["renews_on"] == "2027-02-01"


def test_a_top_up_is_booked_once_needs_confirming_when_huge_and_can_be_undone_after_a_rename(start):
    broker = start()
    admin = broker.client("admin")
    admin.put("/v1/budgets/all", json=ALL["all"]).raise_for_status()
    assert top_up(broker, amount_usd=5_000_000).json()["code"] == "confirmation_needed"
    for _ in range(2):
        budget = top_up(broker, key="once", amount_usd=5_000_000, confirm=True).json()
    assert (budget["limit_usd"], len(budget["top_ups"])) == ("5000500.00", 1)
    assert top_up(broker, key="once", amount_usd=1).json()["code"] == "idempotency_key_reused"
    broker.config_path.with_name("budgets.yaml").write_text(json.dumps({"company": ALL["all"]}))
    eventually(lambda: "company" in budgets(broker))
    for _ in range(2):
        undone = admin.post(f"/v1/top-ups/{budget['top_ups'][0]['id']}/undo").json()
    assert (undone["name"], undone["limit_usd"], undone["top_ups"][0]["undone_by"]) == ("company", "500.00", "admin")
    assert admin.get("/v1/ledger/verify").json()["ok"]


def test_someone_asks_for_more_and_is_granted_it_once(start):
    with Receiver() as slack:
        broker = start(
            budgets={"people": {"for": "team:support", "each": "principal", "limit_usd": 1}},
            notifications={"ops": {"url": slack.url, "format": "slack"}},
        )
        path, admin = "/v1/budgets/people/requests", broker.client("admin")
        assert broker.client("lead").post(path, json={"amount_usd": 3}).status_code == 404
        for amount in (3, 4):
            broker.client("app").post(path, json={"amount_usd": amount, "reason": "Launch"}).raise_for_status()
        eventually(lambda: not items(admin, "/v1/notifications"))
    assert [m["text"] for m in slack.messages] == ["app asks for $3.00 more in the budget people.\nReason: Launch"]
    [request] = budgets(broker)["people"]["requests"]
    answers = [admin.post(f"/v1/budget-requests/{request['id']}", json={"decision": "grant"}) for _ in range(2)]
    assert [answer.status_code for answer in answers] == [200, 409]
    share = budgets(broker, "app")["people"]
    assert (share["limit_usd"], share["requests"][0]["status"]) == ("5.00", "granted")


def test_a_saved_budget_binds_at_once_keeps_comments_and_expands_nothing(start, monkeypatch):
    monkeypatch.setenv("HIDDEN", "made-up-secret")
    broker = start(budgets=ALL)
    admin, file, config = (
        broker.client("admin"),
        broker.config_path.with_name("budgets.yaml"),
        broker.config_path.read_text(),
    )
    file.write_text("# Ask Ann first.\nold: {for: app, limit_usd: 9}\n")
    read = budgets(broker)["all"]["version"]
    saved = admin.put("/v1/budgets/all", json={"for": "*", "limit_usd": 0, "base": read}).json()
    assert broker.client("app").post("/v1/tasks", json={"input": "x"}).status_code == 402
    assert "overrides" in saved["warning"]
    for base in (read, ""):
        assert admin.put("/v1/budgets/all", json={"for": "*", "limit_usd": 1, "base": base}).status_code == 409
    for subject in ("${HIDDEN}", 'label:a=b", limit_usd: 9} # é'):
        assert admin.put("/v1/budgets/0042", json={"for": subject, "limit_usd": "1e-9"}).json()["for"] == subject
    for name, wrong in (("a b", {}), ("a", {"timezone": "Mars/Base"}), ("a", {"for": "team:*"})):
        assert admin.put(f"/v1/budgets/{name}", json=ALL["all"] | wrong).status_code == 422
    assert admin.delete("/v1/budgets/all").json()["items"][0]["limit_usd"] == "500.00"
    assert file.read_text().startswith("# Ask Ann first.\nold: {for: app, limit_usd: 9}\n")
    assert broker.config_path.read_text() == config
    assert items(admin, "/v1/audit", action="budgets.reload")[0]["principal"] == "admin"
