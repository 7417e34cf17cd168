"""`broker policy`, and the same questions over HTTP."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from broker.cli import build
from broker.policy import context
from broker.testing import calls, says
from broker.tools.catalogue import Catalogue
from tests.support import OPEN_POLICY, STARTER, items, submit


@pytest.fixture
def project(tmp_path, monkeypatch):
    for folder in ("config", "policies"):
        shutil.copytree(STARTER / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    return tmp_path


def policy_command(*args):
    result = CliRunner().invoke(build(), ["policy", *map(str, args), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def test_the_starter_policy_is_clean_and_passes_its_cases_without_any_secret(project):
    assert policy_command("check", "--strict")[0] == 0
    assert policy_command("test")[0] == 0
    (project / "policies" / "more.csv").write_text("p, app, admin, keys, allow")
    status, result = policy_command("test")
    assert (status, [case["name"] for case in result["cases"] if not case["passed"]]) == (1, ["apps manage no keys"])


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        ("p, team:aps, call, tool/shell, deny", "Did you mean 'team:apps'"),
        ("p, app, call, shell, allow", "never match"),
        ("p, app, call, tool/shel, deny", "no tool 'shel'"),
        ("p, app, call, model/slow, deny", "no model 'slow'"),
        ("p, app, run, executor/codex, deny", "no executor 'codex'"),
        ("p, app, call, model/*, deny, model.provider == 'OpenAI'", "no model.provider is 'OpenAI'"),
        ("p, app, submit, kind/*, deny, args.amount > 1", "always matches"),
        ("p, app, submit, kind/*, allow, task.kind", "neither true nor false"),
        ("p, app, submit, kind/*, allow, false", "always false"),
        ("p, app, connect, host/a.example, allow\np, *, connect, host/*, deny", "more.csv:2 denies"),
        (
            "p, team:apps, call, tool/read_file, deny, args.path == '.env'\np, app, call, tool/shell, allow",
            "app may also",
        ),
    ],
)
def test_check_warns(project, rules, said):
    (project / "policies" / "more.csv").write_text(rules)
    status, result = policy_command("check")
    [warning] = result["warnings"]
    assert (status, warning[:10]) == (0, "more.csv:1")
    assert said in warning


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("rate_limits: {x: {for: apps, tasks_per_minute: 1}}", "Did you mean team:apps?"),
        ("rate_limits: {x: {for: 'Team:apps', tasks_per_minute: 1}}", "nobody holds Team:apps"),
        ("cost_centres: {aps: '4711'}", "nobody holds team:aps"),
    ],
)
def test_check_warns_of_a_setting_that_covers_nobody(project, setting, said):
    with (project / "config" / "broker.yaml").open("a") as config:
        config.write(setting)
    [warning] = policy_command("check")[1]["warnings"]
    assert said in warning


def test_the_books_are_verified_without_any_secret_and_only_if_there_are_some(project):
    def verify():
        return CliRunner().invoke(build(), ["ledger", "verify"])

    assert "no database" in str(verify().exception)
    CliRunner().invoke(build(), ["keys", "create", "app"])
    assert "intact: 1 rows" in verify().stdout


def test_check_fails_on_a_broken_draft(project):
    (project / "draft.csv").write_text("p, *, cal, *, deny")
    status, result = policy_command("check", "draft.csv")
    assert (status, result["errors"][0][:11]) == (1, "draft.csv:1")


def test_explain_gives_the_rule_and_the_role_path_also_over_http(start):
    broker = start("g, team:support, org:acme\np, org:acme, call, tool/crm.refund, ask, args.amount > 100\n")
    facts = {"args": {"amount": 500}}
    question = {"action": "call", "object": "tool/crm.refund", "context": facts}
    answer = broker.client("app").post("/v1/policy/explain", json=question).json()
    assert (answer["effect"], answer["role_path"]) == ("ask", ["app", "team:support", "org:acme"])
    assert answer["rule"].startswith("policy.csv:14")
    options = ("--context", json.dumps(facts), "--config", broker.config_path)
    assert policy_command("explain", "app", "call", "tool/crm.refund", *options) == (0, answer)

    about_app = question | {"principal": "app"}
    assert broker.client("admin").post("/v1/policy/explain", json=about_app).json() == answer
    assert broker.client("other").post("/v1/policy/explain", json=about_app).status_code == 403
    for wrong in ({"tsak": {}}, {"task": {"data": "x"}}, {"now": "soon"}):
        assert broker.client("app").post("/v1/policy/explain", json=question | {"context": wrong}).status_code == 422


def test_diff_shows_who_would_gain_or_lose_what(start, provider, tmp_path):
    provider.script = [calls("read_file", {"path": "a.txt"}), calls("read_file", {"path": ".env"}), says("ok")]
    broker = start()
    for _ in range(2):
        submit(broker, files={"a.txt": "a", ".env": "b"})
    broker.client("newcomer").post("/v1/tasks", json={"input": "x"})
    admin = broker.client("admin")
    assert admin.post("/v1/policy/diff", json={"files": {"policy.csv": OPEN_POLICY}}).json()["changed"] == 0

    draft = OPEN_POLICY + "p, *, call, tool/read_file, deny, args.path == '.env'\np, newcomer, submit, kind/*, allow\n"
    changes = admin.post("/v1/policy/diff", json={"files": {"draft.csv": draft}}).json()["changes"]
    assert [(c["principal"], c["change"], c["object"], c["count"]) for c in changes] == [
        ("app", "loses", "tool/read_file", 2),
        ("newcomer", "gains", "kind/general", 1),
    ]
    (tmp_path / "draft.csv").write_text(draft)
    command = ("diff", tmp_path / "draft.csv", "--config", broker.config_path)
    assert policy_command(*command)[1]["changes"] == changes
    assert policy_command(*command, "--to", "2020-01-01")[1]["judged"] == 0
    assert admin.post("/v1/policy/diff", json={"files": {"draft.csv": "p, x"}}).json()["code"] == "invalid_policy"


def test_every_documented_field_has_a_value_in_a_real_task(start, provider):
    def present(*names):
        return " && ".join(f"has({name}.{field})" for name in names for field in context.FIELDS[name])

    provider.script = [calls("read_file", {"path": "a.txt"}), says("ok")]
    broker = start(
        f"p, *, call, tool/*, deny, !({present('task', 'caller', 'executor', 'tool')})\n"
        f"p, *, call, model/*, deny, !({present('task', 'caller', 'executor', 'model')})\n"
    )
    assert submit(broker, files={"a.txt": "a"})["status"] == "succeeded"
    assert items(broker.client("admin"), "/v1/audit", effect="deny") == []


def test_the_audit_log_is_narrowed_by_each_filter(start):
    broker = start("p, other, submit, kind/*, deny")
    task, _ = submit(broker), submit(broker)
    broker.client("other").post("/v1/tasks", json={"input": "x"})

    def found(**filters):
        return [(row["principal"], row["action"]) for row in items(broker.client("admin"), "/v1/audit", **filters)]

    assert found(task=task["id"], effect="allow", action="submit") == [("app", "submit")]
    assert found(effect="deny") == found(principal="other") == [("other", "submit")]
    assert found(type="admin") == found(action="keys.create") == [("testing", "keys.create")] * 3


def test_a_wildcard_allows_no_provider_tool_here_as_at_the_meter(project):
    (project / "policies" / "more.csv").write_text("p, x, call, tool/*, allow\np, x, call, tool/provider.a, allow")
    effects = [policy_command("explain", "x", "call", f"tool/provider.{name}")[1]["effect"] for name in "ab"]
    assert effects == ["allow", "deny"]


def test_explain_gives_each_tool_the_effect_that_the_gate_sees(project):
    effects = {name: tool.spec.effect for name, tool in Catalogue().tools.items()}
    effects |= {"load_skill": "reads", "screen_look": "reads", "screen_click": "changes"}
    effects |= {"crm.get_order": "reads", "crm.refund": "irreversible", "crm.note": "changes"}
    with (project / "config" / "broker.yaml").open("a") as config:
        config.write("connectors: {crm: {command: [crm], reads: [get_*], irreversible: [refund]}}")
    rules = (f"p, ana, call, tool/{name}, allow, tool.effect == '{effect}'\n" for name, effect in effects.items())
    (project / "policies" / "more.csv").write_text("".join(rules))
    cases = [{"principal": "ana", "action": "call", "object": f"tool/{name}", "expect": "allow"} for name in effects]
    (project / "cases.yaml").write_text(json.dumps(cases))
    _, result = policy_command("test", "cases.yaml")
    assert [case["name"] for case in result["cases"] if not case["passed"]] == []
