"""Saving the policy, its versions, and what the audit log and `explain` then say."""

import json

import pytest

from broker.config.load import load_config
from broker.identity import Caller, people
from broker.store import write_once
from broker.testing import calls, says
from broker.util import clock
from tests.support import OPEN_POLICY, ended, eventually, items, submit

DENY = "p, app, submit, kind/general, deny\n"


def save(broker, text, **fields):
    admin = broker.client("admin")
    now = admin.get("/v1/policy").json()
    base = (now["on_disk"] or now)["version"]
    return admin.put("/v1/policy", json={"files": {"policy.csv": text}, "base": base} | fields)


def audit(broker, **query):
    return items(broker.client("admin"), "/v1/audit", **query)


def edit_config(broker, **sections):
    broker.config_path.write_text(json.dumps(json.loads(broker.config_path.read_text()) | sections))


def test_a_save_is_in_force_at_once_with_its_author_and_can_be_rolled_back(broker):
    admin = broker.client("admin")
    saved = save(broker, OPEN_POLICY + DENY, note="Stop app").json()
    assert broker.client("app").post("/v1/tasks", json={"input": "x"}).status_code == 403
    assert broker.policy_path.read_text() == OPEN_POLICY + DENY
    assert (saved["number"], saved["author"], f"+{DENY}" in saved["diff"]) == (2, "admin", True)
    admin.post("/v1/policy/versions/1/restore", json={"base": saved["version"]}).raise_for_status()
    assert broker.policy_path.read_text() == OPEN_POLICY
    assert submit(broker)["status"] == "succeeded"
    listed = [
        (version["number"], version["author"], version["note"]) for version in items(admin, "/v1/policy/versions")
    ]
    assert listed == [(3, "admin", "Back to version 1"), (2, "admin", "Stop app"), (1, None, "")]
    assert [row["summary"] for row in audit(broker, action="policy.reload")] == [
        "admin changed the policy. Reason: Back to version 1",
        "admin changed the policy. Reason: Stop app",
    ]


@pytest.mark.parametrize(
    ("text", "fields", "code"),
    [
        (OPEN_POLICY + DENY, {"base": "0" * 16}, "edit_conflict"),
        (OPEN_POLICY + "p, broken\n", {}, "invalid_policy"),
        (OPEN_POLICY + "p, admin, admin, policy, deny\n", {}, "locks_you_out"),
        (OPEN_POLICY + DENY, {}, "tests_failed"),
        ("", {"files": {"../config/policy.csv": OPEN_POLICY}}, "invalid_policy"),
        ("", {"files": {"tests.yaml": OPEN_POLICY}}, "invalid_policy"),
    ],
)
def test_a_refused_save_changes_nothing(broker, text, fields, code):
    case = "- {principal: app, action: submit, object: kind/general, expect: allow}\n"
    broker.policy_path.with_name("tests.yaml").write_text(case)
    assert save(broker, text, **fields).json()["code"] == code
    assert {path.name: path.read_text() for path in broker.policy_path.parent.iterdir()} == {
        "policy.csv": OPEN_POLICY,
        "tests.yaml": case,
    }


def test_an_edit_on_disk_is_neither_overwritten_nor_put_down_to_the_next_author(broker):
    read = broker.client("admin").get("/v1/policy").json()["version"]
    broker.policy_path.write_text(OPEN_POLICY + DENY)
    assert save(broker, OPEN_POLICY + "g, ann, team:support\n", base=read).status_code == 409
    assert [row["principal"] for row in audit(broker, action="policy.reload")] == ["local:files"]


def test_a_save_is_undone_while_the_config_is_broken_and_mends_a_broken_policy(broker):
    broker.key("admin")
    config = broker.config_path.read_text()
    edit_config(broker, budget={})
    assert save(broker, OPEN_POLICY + DENY).json()["code"] == "files_not_in_force"
    assert broker.policy_path.read_text() == OPEN_POLICY
    broker.policy_path.write_bytes(b"\xef\xbb\xbfp, broken\r\n")
    broker.config_path.write_text(config)
    save(broker, OPEN_POLICY + DENY).raise_for_status()
    assert broker.policy_path.read_bytes() == (OPEN_POLICY + DENY).replace("\n", "\r\n").encode("utf-8-sig")
    assert broker.client("admin").get("/v1/policy").json()["reload_error"] is None


def test_files_that_cannot_be_written_say_so(broker, monkeypatch):
    monkeypatch.setattr("broker.ops.editing.os.access", lambda path, mode: False)
    assert "may not write" in broker.client("admin").get("/v1/policy").json()["read_only"]
    assert save(broker, OPEN_POLICY + DENY).json()["code"] == "read_only"


def test_edits_on_disk_are_audited_with_their_diff_also_when_the_broker_was_stopped(start):
    broker = start(budgets={"all": {"for": "*", "limit_usd": 5}})
    broker.stop()
    broker.policy_path.write_text(OPEN_POLICY + DENY)
    broker.start()
    [row] = audit(broker, action="policy.reload")
    assert f"+{DENY}" in row["detail"]["diff"] and row["summary"] == "An edit on disk changed the policy."
    edit_config(broker, budgets={"all": {"for": "*", "limit_usd": 50}}, max_wait_s=60)
    [row] = eventually(lambda: audit(broker, action="budgets.reload"))
    assert row["detail"]["diff"].splitlines()[-2:] == [
        '-all: {for: "*", limit_usd: 5, per: month, timezone: UTC}',
        '+all: {for: "*", limit_usd: 50, per: month, timezone: UTC}',
    ]
    broker.stop()
    broker.start()
    changes = [row for row in audit(broker, type="admin") if row["action"].endswith(".reload")]
    assert (len(changes), changes[0]["summary"]) == (3, "An edit on disk changed the config: max_wait_s.")


def test_an_unchanged_draft_changes_nothing_whatever_was_edited_before(broker):
    submit(broker)
    save(broker, OPEN_POLICY + DENY).raise_for_status()
    unchanged, undone = (
        broker.client("admin").post("/v1/policy/review", json={"files": {"policy.csv": text}}).json()
        for text in ((OPEN_POLICY + DENY).replace("\n", "\r\n"), OPEN_POLICY)
    )
    assert (unchanged["changed"], unchanged["diff"], unchanged["judged"] > 0) == (0, "", True)
    assert [(change["change"], change["object"]) for change in undone["changes"]] == [("gains", "kind/general")]


def test_explain_uses_and_names_the_groups_that_a_person_last_signed_in_with(start):
    oidc = {"issuer": "http://127.0.0.1:1", "audience": "urn:broker", "groups": {"Finance": "role:finance"}}
    broker = start("p, oidc:*, read, metrics, allow\np, role:finance, read, metrics, deny\n", oidc=oidc)
    write_once(load_config(broker.config_path), people.note, Caller("oidc:ann", ("role:finance",)), clock.now_ms())
    for object, effect in (("spend/support", "allow"), ("metrics", "deny")):
        question = {"principal": "oidc:ann", "action": "read", "object": object}
        answer = broker.client("admin").post("/v1/policy/explain", json=question).json()
        assert (answer["effect"], answer["groups"]) == (effect, ["role:finance"])


def test_the_audit_says_who_decided_an_approval_and_why_until_the_task_is_erased(start, provider):
    provider.script = [calls("write_file", {"path": "a.txt", "content": "a"}), says("ok")]
    broker = start("p, *, call, tool/write_file, ask\n")
    task = submit(broker)
    answer = {"decision": "deny", "reason": "Not for Ann."}
    broker.client("lead").post(f"/v1/approvals/{task['waiting']['approval_id']}", json=answer)
    ended(broker, task)
    assert [row["summary"] for row in audit(broker, task=task["id"], principal="lead")] == [
        "lead denied app's request to call write_file. Reason: Not for Ann.",
        "lead has the right to decide approvals for team:support.",
    ]
    broker.client("admin").post("/v1/erasures", json={"task": task["id"]})
    assert "Ann" not in json.dumps(audit(broker, facts=True))
    assert broker.client("admin").get("/v1/ledger/verify").json()["ok"]


def test_a_refusal_names_its_condition_and_a_preview_leaves_no_row(start):
    broker = start("p, ann, submit, kind/*, allow, task.max_cost_usd < 0.5\n")
    assert broker.client("ann").post("/v1/routes/preview", json={"input": "x"}).status_code == 403
    assert audit(broker, principal="ann") == []
    broker.client("ann").post("/v1/tasks", json={"input": "x"})
    [row] = audit(broker, principal="ann")
    assert row["summary"].startswith("ann was not allowed to submit a task of kind general.")
    assert row["summary"].endswith("allow, task.max_cost_usd < 0.5.") and "does not hold" in row["summary"]
