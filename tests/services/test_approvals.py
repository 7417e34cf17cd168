import json

import pytest

from broker.services import diffs
from broker.testing import calls, says
from broker.util import clock
from tests.cli.test_cli import broker_command
from tests.support import ended, eventually, file_of, items, refresh, submit

ASK = "p, *, call, tool/write_file, ask\np, *, submit, kind/held, ask\n"
WRITE = calls("write_file", {"path": "a.txt", "content": "one\nTWO\n"})


def answer(broker, task, decision="approve", by="lead", **more):
    path = f"/v1/approvals/{task['waiting']['approval_id']}"
    return broker.client(by).post(path, json={"decision": decision, **more})


def test_an_approval_survives_a_crash_and_works_once(start, provider):
    provider.script = [WRITE, WRITE, says("ok")]
    broker = start(ASK, own_process=True)
    task = submit(broker, files={"a.txt": "one\ntwo\n"})
    broker.kill()
    broker.start()
    [shown] = items(broker.client("lead"), "/v1/approvals")
    assert shown["id"] == task["waiting"]["approval_id"]
    assert shown["diff"] == "--- a/a.txt\n+++ b/a.txt\n@@ -1,2 +1,2 @@\n one\n-two\n+TWO\n"
    assert [answer(broker, task).status_code for _ in range(2)] == [200, 409]

    again = refresh(broker, task)
    assert file_of(broker, task, "a.txt") == "one\nTWO\n"
    assert again["waiting"]["approval_id"] != shown["id"]
    assert answer(broker, again, "deny", reason="Once is enough.").json()["status"] == "denied"
    ended(broker, task)
    written, refused = provider.asked[-1].tool_results
    assert "Wrote a.txt." in written
    assert "lead refused this: Once is enough." in refused
    decided = broker.client("app").get(f"/v1/approvals/{shown['id']}").json()
    assert (decided["status"], decided["decided_by"]) == ("approved", "lead")


def test_a_held_submission_shows_its_request_and_runs_nothing(start, provider):
    broker = start(ASK)
    task = submit(broker, "Refund all.", kind="held", limits={"max_cost_usd": 7})
    [shown] = items(broker.client("lead"), "/v1/approvals")
    assert (shown["tool"], shown["args"]["input"], shown["args"]["limits"]["max_cost_usd"]) == (None, "Refund all.", 7)
    answer(broker, task, "deny", reason="No.")
    assert (ended(broker, task)["stop_reason"], provider.asked) == ("denied", [])


def test_nobody_approves_their_own_task_or_one_on_their_behalf(start):
    rules = "g, app, role:admin\ng, lead, team:support\ng, alias, lead\np, app, impersonate, lead, allow\n"
    broker = start(ASK + rules)
    task = submit(broker, kind="held", on_behalf_of="lead")
    for who, status in (("app", 403), ("lead", 403), ("alias", 404), ("other", 404)):
        assert answer(broker, task, by=who).status_code == status
        assert broker.client(who).get("/v1/approvals/count").json() == {"pending": 0}
    assert answer(broker, task, by="admin").status_code == 200


def test_conditions_see_the_task_and_the_call_and_pages_stay_full(start, provider):
    condition = "tool.name == 'write_file' && args.path == 'yes' && task.labels.shop == 'berlin'"
    broker = start(f"{ASK}p, junior, approve, team:support, allow, {condition}")
    provider.script = lambda asked: calls("write_file", {"path": asked.prompt.split()[-1], "content": ""})
    wishes = [("no", "berlin"), ("yes", "paris"), ("yes", "berlin")] * 3
    tasks = [submit(broker, path, labels={"shop": shop}) for path, shop in wishes]
    page = broker.client("junior").get("/v1/approvals?limit=2").json()
    assert [item["task_id"] for item in page["items"]] == [tasks[2]["id"], tasks[5]["id"]]
    assert len(items(broker.client("junior"), "/v1/approvals", limit=2)) == 3
    assert [broker.client(who).get("/v1/approvals/count").json()["pending"] for who in ("junior", "lead")] == [3, 9]
    assert [answer(broker, task, by="junior").status_code for task in tasks[:3]] == [404, 404, 200]


def test_an_approval_expires_or_is_withdrawn_with_its_task(start, monkeypatch):
    broker = start(ASK, max_wait_s=3600)
    late, cancelled = submit(broker, kind="held"), submit(broker, kind="held")
    broker.client("app").post(f"/v1/tasks/{cancelled['id']}/cancel")
    now = clock.now_ms
    monkeypatch.setattr(clock, "now_ms", lambda: now() + 3_600_001)
    assert items(broker.client("lead"), "/v1/approvals") == []
    assert [answer(broker, task).status_code for task in (late, cancelled)] == [409, 409]
    assert ended(broker, late)["stop_reason"] == "expired"
    paths = (f"/v1/approvals/{task['waiting']['approval_id']}" for task in (late, cancelled))
    assert [broker.client("lead").get(path).json()["status"] for path in paths] == ["expired", "withdrawn"]


def test_policy_is_asked_again_when_an_approval_is_used(start, provider):
    provider.script = [WRITE, says("ok")]
    broker = start(ASK)
    task = submit(broker)
    broker.policy_path.with_name("more.csv").write_text("p, *, call, tool/write_file, deny")
    eventually(lambda: "more.csv" in broker.services.runtime.policy.files)
    answer(broker, task)
    ended(broker, task)
    assert file_of(broker, task, "a.txt") is None


def test_the_command_lists_shows_and_decides(start, provider):
    provider.script = [calls("edit_file", {"path": "a.txt", "old": "red", "new": "blue\x1b[2K"}), says("ok")]
    broker = start(ASK)
    task = submit(broker, files={"a.txt": "red"})
    approval_id, env = task["waiting"]["approval_id"], {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("lead")}
    assert approval_id in broker_command("approvals", env=env).stdout
    shown = broker_command("approvals", "show", approval_id, env=env).stdout
    assert "-red\n+blue" in shown
    assert "\x1b" not in shown
    assert (
        json.loads(broker_command("approvals", "approve", approval_id, "--json", env=env).stdout)["status"]
        == "approved"
    )
    assert ended(broker, task)["status"] == "succeeded"


@pytest.mark.parametrize("changed", [1, 5000])
def test_a_diff_leaves_out_what_is_the_same_at_both_ends(changed):
    same = "same\n" * 50_000
    lines = diffs.unified("a", same + "old\n" * changed + same, same + "new\n" * changed + same).splitlines()
    assert lines[2] == f"@@ -49998,{changed + 6} +49998,{changed + 6} @@"
    assert (lines.count("-old") - lines.count("+new"), lines.count("+same") - lines.count("-same")) == (0, 0)
    assert lines.count("+new") == changed
