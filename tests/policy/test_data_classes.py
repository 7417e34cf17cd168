"""A data class is the same in any letter case."""

from itertools import product

import pytest

from broker.policy import Actor
from broker.policy.load import parse_policy
from tests.support import OPEN_POLICY, submit

OPEN = "p, *, *, *, allow\n"
SPELLINGS = ("pii", "PII", "Pii")


@pytest.mark.parametrize(
    "condition",
    [
        "'NAME' in task.data",
        "task.kind == 'Mixed' && \"NAME\" in task['data']",
        "'PHI' in task.data || 'NAME' in task.data",
        "task.data == ['NAME']",
        "['NAME'] == task.data",
        "task.data[0] == 'NAME'",
        "task.data.exists(d, d == 'NAME')",
        "task.data.exists(d, 'NAME' == d)",
        "!task.data.all(d, d != 'NAME')",
        "task.data.exists(d, d in ['PHI', 'NAME'])",
        "task.data.exists(d, d.startsWith('NAME'))",
        "task.data.exists(d, d.matches('^NAME$'))",
        "task.data.exists(d, d.lowerAscii() == 'pii')",
        "task.data.filter(a, a != 'Other').exists(b, b == 'NAME')",
        "['PHI', 'NAME'].exists(c, c in task.data)",
        "task.labels.class in task.data",
        "task.labels['class'] in task.data",
        "task.data.exists(d, d in {'NAME': true})",
        "task.data.exists(d, 'Role:' + d in ['Role:NAME'])",
        "task.data != null && task.data.map(d, d.size()).exists(n, n == args.size)",
        "args.name.trim() in task.data",
        "task.data.exists(d, d in args.names)",
        "task.data.exists(d, d == args.name)",
        "'NAME' in (task.data)",
        "('NAME') in task.data",
        "!(!('NAME' in (task.data)))",
        "task.data.exists(d, d.trim() == 'NAME')",
        "task.data.exists(d, (d) == 'NAME')",
        "task.data.exists(d, d.trim().matches('^[A-Z]{3}$'))",
        "task.data.exists(d, (d + '-eu').matches('^[a-z]{3}-eu$')) && !task.kind.matches('^mixed$')",
        "task.data.exists(d, string(d).matches('^NAME$'))",
        "task.data.exists(d, (d + '-eu').startsWith('NAME-'))",
        "task.data.exists(d, 'NAME'.contains(d))",
        "'NAME' in task.data + ['Extra']",
        "'NAME' in task.data.filter(d, d != 'x')",
        "'NAME' in task.data.map(d, d)",
        "(task.kind == 'Mixed' ? 'NAME' : 'PHI') in task.data",
        "['NAME'].exists(c, c in (task.data))",
        "size(task.data) > 0 && 'NAME' in task.data",
    ],
)
def test_a_condition_matches_a_class_in_any_spelling_and_no_other_class(condition):
    for written, sent in product(SPELLINGS, [*SPELLINGS, "other"]):
        # An allow, since a deny would also match if the condition failed.
        policy = parse_policy({"p.csv": f"p, *, call, *, allow, {condition.replace('NAME', written)}"})
        task = {"data": [sent], "kind": "Mixed", "labels": {"class": written}}
        facts = {"task": task, "args": {"name": written, "names": [written], "size": 3}}
        assert policy.decide(Actor("app"), "call", "tool/x", facts).allowed is (sent != "other"), (written, sent)


@pytest.mark.parametrize(
    "condition",
    ["args.data == 'PII'", "args.note == \"'PII' in task.data\"", "'PII' in args", "[args.data].exists(d, d == 'PII')"],
)
def test_other_text_in_the_same_condition_keeps_its_case(condition):
    policy = parse_policy({"p.csv": f"p, *, call, *, allow, task.data.exists(d, d == 'PII') && {condition}"})
    for name, expected in (("PII", True), ("pii", False)):
        args = {"data": name, "note": f"'{name}' in task.data", name: 1}
        assert (
            policy.decide(Actor("app"), "call", "tool/x", {"task": {"data": ["pii"]}, "args": args}).allowed is expected
        )


@pytest.mark.parametrize(("held", "written"), list(product(SPELLINGS, SPELLINGS)))
def test_a_data_role_binds_in_any_spelling(held, written):
    rules = f"p, data:{written}, call, tool/a, allow\ng, data:{written}, role:r\np, role:r, call, tool/b, allow\n"
    rules += f"p, *, call, tool/c, allow, 'data:{written}' in caller.roles\ng, app, data:{held}"
    policy = parse_policy({"p.csv": rules})
    for actor in Actor("app"), Actor("oidc:ann", (f"data:{held}",)):
        assert [policy.decide(actor, "call", f"tool/{name}", {}).effect for name in "abc"] == ["allow"] * 3
        assert policy.data_classes(actor) == ("pii",)
        assert f"data:{held}" in policy.standing(actor).grants


def test_a_request_meets_rules_and_drafts_in_another_spelling(start):
    broker = start("p, *, call, model/*, deny, 'pii' in task.data\n")
    assert broker.client("app").post("/v1/tasks", json={"input": "x", "data": ["PII"]}).status_code == 403
    assert submit(broker, data=["PHI"])["status"] == "succeeded"
    draft = {"policy.csv": OPEN_POLICY + "p, *, submit, kind/*, deny, 'Phi' in task.data"}
    changes = broker.client("admin").post("/v1/policy/diff", json={"files": draft}).json()["changes"]
    assert [(c["action"], c["count"]) for c in changes if c["change"] == "loses"] == [("submit", 1)]
