"""Casbin decides under `model.conf`, and the index changes none of its answers."""

import re
from itertools import product

import casbin
import pytest
from casbin.rbac.default_role_manager import RoleManager
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.errors import SetupError
from broker.policy import Actor
from broker.policy.enforcer import BUILT_IN_MODEL, new_casbin
from broker.policy.load import load_policy, parse_policy
from broker.policy.roles import Roles
from tests.support import ROOT, STARTER, eventually

OPEN = "p, *, *, *, allow\n"
LAST_TERM = "p.rule in r.met"

PRINCIPALS = ["ann", "oidc:bob@acme.example"]
ROLES = ["role:a", "role:b", "team:x", "team:y", "role:top"]
CHAIN = [(f"role:{low}", f"role:{high}") for low, high in zip(["b", *range(14)], [*range(14), "top"], strict=True)]
OBJECTS = {
    "call": ["tool/a", "tool/a.b", "tool/provider.a", "model/a"],
    "submit": ["kind/a"],
    "delegate": ["executor/a"],
    "connect": ["host/a.example", "host/10.0.0.1"],
}
PATTERNS = {
    "call": ["tool/*", "tool/a*", "*.b", "tool/provider.*", "*/a"],
    "submit": ["kind/*"],
    "delegate": ["executor/*"],
    "connect": ["host/*", "host/*.example", "host/10.0.*"],
}
CONDITIONS = {"": [True, True], "args.n > 0": [False, True], "args.n < 1": [True, False], "args.gone": [None, None]}
"""Each with its value for n = 0 and n = 1. None is a failure."""


@st.composite
def rules(draw):
    action = draw(st.sampled_from(list(OBJECTS)))
    object = draw(st.sampled_from([*OBJECTS[action], *PATTERNS[action], "*"]))
    can_wait = action in ("call", "submit") and object != "model/a"
    effect = draw(st.sampled_from(["allow", "allow", "deny"] + ["ask"] * can_wait))
    subject = draw(st.sampled_from(["*", "team:*", "oidc:*", *ROLES, *PRINCIPALS]))
    return subject, draw(st.sampled_from([action, "*"])), object, effect, draw(st.sampled_from(["", *CONDITIONS]))


LINKS = st.lists(
    st.tuples(st.sampled_from([*PRINCIPALS, "oidc:*@acme.example", "team:*", *ROLES]), st.sampled_from(ROLES)),
    max_size=8,
)
ACTORS = st.builds(
    Actor,
    st.sampled_from(PRINCIPALS),
    st.lists(st.sampled_from(ROLES), max_size=2).map(tuple),
    st.sampled_from(["", "x", "y"]),
    st.just(""),
    st.just(()),
)


def as_policy(lines, links):
    text = [", ".join(["p", *line]) for line in lines] + [f"g, {member}, {role}" for member, role in links]
    return parse_policy({"p.csv": "\n".join(text)})


@settings(max_examples=150, deadline=None)
@given(st.lists(rules(), min_size=3, max_size=12), LINKS, ACTORS, st.integers(0, 1))
def test_an_enforcer_that_has_every_rule_agrees(lines, links, actor, n):
    def whole(ask_as):
        enforcer = new_casbin(BUILT_IN_MODEL, Roles())
        enforcer.add_policies([[*line[:3], line[3].replace("ask", ask_as), str(i)] for i, line in enumerate(lines)])
        for link in links + CHAIN:
            enforcer.add_grouping_policy(*link)
        return enforcer

    policy, firm, unheld = as_policy(lines, links + CHAIN), whole("ask"), whole("deny")
    values = [(CONDITIONS[condition][n], effect) for *_, effect, condition in lines]
    met = {str(i) for i, (value, effect) in enumerate(values) if value or (value is None and effect != "allow")}
    for action, objects in OBJECTS.items():
        for object, private in product(objects, [False, True] if action == "connect" else [False]):
            request = actor, action, object, private, met
            expected = "allow" if firm.enforce(*request) else "deny"
            if expected == "allow" and object.startswith(("tool/", "kind/")) and not unheld.enforce(*request):
                expected = "ask"
            assert (
                policy.decide(actor, action, object, {"args": {"n": n}, "host": {"private": private}}).effect
                == expected
            )


@settings(max_examples=100, deadline=None)
@given(LINKS, ACTORS)
def test_roles_reach_as_far_as_in_casbins_own_walk_with_the_patterns_written_out(links, actor):
    names = [*PRINCIPALS, *ROLES]
    plain = [(name, role) for member, role in links for name in names if re.fullmatch(member.replace("*", ".*"), name)]
    plain += [*CHAIN, *((actor.principal, group) for group in actor.groups)]

    def reached(start, links):
        manager = RoleManager(40)
        for link in links:
            manager.add_link(*link)
        return {name for name in names if manager.has_link(start, name)}

    direct = reached(actor.principal, [link for link in plain if not link[0].startswith("team:")])
    own_team = reached(f"team:{actor.team}", plain) if f"team:{actor.team}" in direct else set()
    binds = reached(actor.principal, plain)
    grants = {name for name in direct if not name.startswith("team:")} | own_team if actor.team else binds
    roles = as_policy([], links + CHAIN).roles
    assert {name for name in names if roles.has_link(actor, name)} == binds
    assert {name for name in names if roles.has_link(actor, name, actor.team)} == grants


def edited(old, new):
    assert old in BUILT_IN_MODEL
    return BUILT_IN_MODEL.replace(old, new)


def with_term(term):
    return edited(LAST_TERM, f"{term} && \\\n    {LAST_TERM}")


def test_the_starter_model_is_the_built_in_one():
    assert (STARTER / "policies" / "model.conf").read_text() == BUILT_IN_MODEL


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize("named", ["", "policy.csv"])
def test_the_documented_edit_of_the_model_changes_decisions_and_the_version(tmp_path, saved, named):
    (tmp_path / "policy.csv").write_text(OPEN + "g, root, role:admin")
    before = load_policy(tmp_path / named)
    [term] = re.findall(r"```ini\n(.*) && \\", (ROOT / "docs" / "policy.md").read_text())
    (tmp_path / "model.conf").write_bytes(saved(with_term(term)).encode())
    after = load_policy(tmp_path / named)
    found = [p.decide(Actor(who), "admin", "keys", {}).effect for p in (before, after) for who in ("app", "root")]
    assert found == ["allow", "allow", "deny", "allow"]
    assert before.version != after.version


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("", "empty"),
        ("nonsense", "Casbin cannot use it"),
        (edited(" && !some(where (p.eft == deny))", ""), "[policy_effect] must have"),
        (edited("some(where (p.eft == allow)) && ", ""), "[policy_effect] must have"),
        (edited("obj, eft, rule", "obj, rule, eft"), "[policy_definition] must have"),
        (edited("g = _, _", ""), "[role_definition] must have"),
        (edited("g = _, _", "g = _, _\ng2 = _, _"), "nothing else"),
        (edited("matches(p.obj, r.obj)", "keyMatch(r.obj, p.obj)"), "must keep `matches(p.obj, r.obj)`"),
        (edited(LAST_TERM, LAST_TERM + ' || r.sub.principal == "root"'), "must keep"),
        (edited("matches(p.obj, r.obj) && \\", "matches(p.obj, r.obj) # why && \\"), "must keep"),
        (edited("matches(p.obj, r.obj) && \\", "matches(p.obj, r.obj) &&"), "whole expression"),
        (with_term('(r.act != "admin" || r.object == "keys")'), "Did you mean 'r.obj'"),
        (with_term('timeMatch("_", "_")'), "'timeMatch' is not known"),
        (with_term('p.eft == "allow"'), "passes over deny rules"),
        (with_term('p.eft != "ask"'), "passes over ask rules"),
        (with_term("matches(r.obj)"), "Casbin cannot use it"),
    ],
    ids=lambda value: value[:30],
)
def test_a_model_that_cannot_work_is_refused(model, said):
    with pytest.raises(SetupError, match=rf"model\.conf.*{re.escape(said)}"):
        parse_policy({"policy.csv": OPEN, "model.conf": model})


def test_no_half_saved_model_is_accepted():
    for length in range(len(BUILT_IN_MODEL.rstrip())):
        with pytest.raises(SetupError):
            parse_policy({"policy.csv": OPEN, "model.conf": BUILT_IN_MODEL[:length]})


def test_a_request_on_which_the_matcher_fails_is_denied(caplog):
    policy = parse_policy({"policy.csv": OPEN, "model.conf": with_term('(r.act != "admin" || r.obj > 1)')})
    assert [policy.decide(Actor("app"), action, "x", {}).effect for action in ("read", "admin")] == ["allow", "deny"]
    assert "model.conf failed" in caplog.text


def test_a_repeated_question_does_not_reach_casbin_and_a_stranger_does_not_stay_in_its_graph(monkeypatch):
    policy = parse_policy({"policy.csv": OPEN + "g, oidc:*, role:staff"})
    assert policy.decide(Actor("oidc:ann"), "call", "tool/x", {}).allowed
    monkeypatch.delattr(casbin.core_enforcer.CoreEnforcer, "enforce_ex")
    assert policy.decide(Actor("oidc:ann"), "call", "tool/x", {}).allowed
    assert set(policy.roles.all_roles) == {"oidc:*", "role:staff"}


def test_a_running_broker_follows_its_model_and_keeps_the_last_good_one(start):
    broker = start()
    admin, path = broker.client("admin"), broker.policy_path.with_name("model.conf")

    def in_force():
        return admin.get("/v1/policy").json()

    def submitting():
        return broker.client("app").post("/v1/tasks", json={"input": "x"}).status_code

    assert submitting() < 300
    path.write_text(edited('(r.act != "delegate" || p.eft != "allow" || p.act == r.act)', 'r.act != "submit"'))
    eventually(lambda: "model.conf" in in_force()["files"])
    assert submitting() == 403
    assert 'reach further without `(r.act != "delegate"' in in_force()["warnings"][0]
    draft = {"files": {"policy.csv": broker.policy_path.read_text()}}
    assert admin.post("/v1/policy/diff", json=draft).json()["version"] == in_force()["version"]

    path.write_text(edited(LAST_TERM, "True"))
    assert "model.conf" in eventually(lambda: in_force()["reload_error"])
    assert submitting() == 403
