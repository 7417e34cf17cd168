"""Reading policy files and deciding by them, with no server."""

import csv
import io
import re
from ipaddress import ip_address

import pytest

from broker.errors import SetupError
from broker.policy import Actor, hosts
from broker.policy.load import load_policy, parse_policy
from broker.util import clock

OPEN = "p, *, *, *, allow\n"
HAND_WRITTEN = """\
# p, subject, action, object, effect[, condition]
p, *, call, tool/shell, deny, "args.command in ['rm', 'a, b']"
p, *, call, tool/fetch, deny, args.url in ["x", "y # z"]

p, team:support, call, tool/*, allow
g, app, team:support
"""


def effect(text, action="call", object="tool/shell", who="app", **facts):
    return parse_policy({"policy.csv": text}).decide(Actor(who), action, object, facts).effect


def through_a_spreadsheet(text, **dialect):
    rows, saved = list(csv.reader(io.StringIO(text))), io.StringIO()
    width = max(map(len, rows))
    csv.writer(saved, **dialect).writerows(row + [""] * (width - len(row)) for row in rows)
    return saved.getvalue()


def in_one_column(text):
    saved = io.StringIO()
    csv.writer(saved, delimiter=";").writerows([line, ""] for line in text.splitlines())
    return saved.getvalue()


SAVED_AS = {
    "typed": lambda text: text,
    "BOM before a deny": lambda text: "\ufeff" + text.partition("\n")[2],
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "upper case": lambda text: text.replace("p, *, call, tool/shell, deny", "P, *, CALL, Tool/Shell, Deny"),
    "quoted fields": lambda text: text.replace("tool/shell", '"tool/shell"'),
    "remarks": lambda text: text.replace("\n", "  # it's, so\n"),
    "empty rows": lambda text: text.replace("\n", "\n,,,,\n"),
    "title and header": lambda text: "Acme policy\ntype,subject,action,object,effect,condition\n" + text,
    "no-break spaces": lambda text: text.replace(", call,", ",\xa0call\xa0,"),
    "spreadsheet": through_a_spreadsheet,
    "spreadsheet twice": lambda text: through_a_spreadsheet(through_a_spreadsheet(text)),
    "every cell quoted": lambda text: through_a_spreadsheet(text, quoting=csv.QUOTE_ALL),
    "semicolons": lambda text: "sep=;\n" + through_a_spreadsheet(text, delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs": lambda text: through_a_spreadsheet(text, delimiter="\t", quoting=csv.QUOTE_ALL),
    "one column": in_one_column,
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved_as):
    (tmp_path / "Policy.CSV").write_bytes(SAVED_AS[saved_as](HAND_WRITTEN).encode())
    (tmp_path / "._Policy.CSV").write_bytes(b"\x00\x05\xff")
    policy = load_policy(tmp_path)
    assert [str(rule).partition(": ")[2] for rule in policy.rules] == [
        "p, *, call, tool/shell, deny, args.command in ['rm', 'a, b']",
        'p, *, call, tool/fetch, deny, args.url in ["x", "y # z"]',
        "p, team:support, call, tool/*, allow",
    ]
    for command, expected in (("a, b", "deny"), ("ls", "allow")):
        assert policy.decide(Actor("app"), "call", "tool/shell", {"args": {"command": command}}).effect == expected


@pytest.mark.parametrize("ending", ["deny # no", "deny,", 'deny,""', "deny, TRUE", '"deny # no"'])
def test_what_follows_an_effect_does_not_lose_it(ending):
    assert effect(f"{OPEN}p, *, call, tool/shell, {ending}") == "deny"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("p, bob, call, deny", "cell is missing"),
        ("p, , call, tool/shell, deny", "cell is missing"),
        ("g, a, b, c", "one too many"),
        ("x, *, call, tool/shell, deny", "not a rule"),
        ("p * call tool/shell deny", "not a rule"),
        ("g app role:banned", "not a rule"),
        ("app, role:banned", "not a rule"),
        ("p, *, cal, tool/shell, deny", "Did you mean 'call'"),
        ("p, *, call, tool/shell, block", "not an effect"),
        ("p, *, call, shell, deny", "model/NAME, tool/NAME"),
        ("p, *, call, model/*, ask", "can wait for approval"),
        ("p, *, call, tool/she\u200bll, deny", "hidden character"),
        ("p, *, connect, host/example.com:443, deny", "host.port"),
        ("p, App, call, tool/shell, deny\ng, app, team:a", "letter case"),
        ("g, app, role:*", "has a *"),
        ("p, *, call, *, deny, args.n > 1)", "not valid CEL"),
        ('p, *, call, *, deny, "args.n > 1', "not valid CEL"),
        ("p, *, call, *, deny, args.n > 1, a note", "not valid CEL"),
        ("p, *, call, *, deny, args.a == \u2018x\u2019", "straight quotes"),
        ("p, *, call, *, deny, 'args.n > 1'", "only text"),
        ("p, *, call, *, deny, arg.n > 1", "Did you mean 'args'"),
        ("p, *, call, *, deny, task.max_cost > 1", "Did you mean 'max_cost_usd'"),
        ("p, *, call, *, deny, task['dta'].size() > 1", "Did you mean 'data'"),
        ("p, *, call, *, deny, args.a.startswith('x')", "Did you mean 'startsWith'"),
        ("p, *, call, *, deny, task.data == 'customer'", "is a list"),
        ("p, *, call, *, deny, task.max_steps == '5'", "is a number"),
        ("p;*;call;*;deny;args.a == 'x; y'", "cut inside a text"),
        ("p, *, call, *, deny, " + "(" * 500 + "true" + ")" * 500, "levels of brackets"),
    ],
)
def test_anything_else_is_refused_with_its_place_and_the_fix(line, said):
    with pytest.raises(SetupError, match=rf"(?s)policy\.csv:2.*{re.escape(said)}"):
        parse_policy({"policy.csv": f"# Ours\n{line}\n"})


def test_every_fault_is_named_at_once_and_an_unreadable_file_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"a\.csv:1: .*\nb\.csv:2: "):
        parse_policy({"a.csv": "p, x", "b.csv": OPEN + "A title below a rule"})
    with pytest.raises(SetupError, match=r"denials\.csv:1: the file is empty"):
        parse_policy({"a.csv": OPEN, "denials.csv": ""})
    (tmp_path / "policy.csv").write_text(OPEN, "utf-16")
    with pytest.raises(SetupError, match="Save it as CSV UTF-8"):
        load_policy(tmp_path)


def test_no_rules_allow_nothing():
    assert effect("# Nothing yet\n") == "deny"


@pytest.mark.parametrize(
    ("pattern", "name", "matched"),
    [
        ("*.read", "db.drop", False),
        ("*.read", "db.read", True),
        ("a/*/read", "a/x/write", False),
        ("a.b", "aXb", False),
        ("*", "openai/gpt", True),
        ("*", ".env", True),
        ("a/*", "a/.env", True),
        ("*/b", "a/b", True),
        ("a/**", "a/.git/x", True),
        ("a*a", "a", False),
    ],
)
def test_a_star_matches_any_run_and_nothing_else_is_special(pattern, name, matched):
    assert effect(f"{OPEN}p, *, call, tool/{pattern}, deny", object=f"tool/{name}") == ("deny" if matched else "allow")


def test_a_role_binds_through_any_number_of_links_and_loops():
    chain = "".join(f"g, role:{n}, role:{n + 1}\n" for n in range(30)) + "g, app, role:0\ng, role:30, role:0\n"
    assert effect(f"{OPEN}{chain}p, role:30, call, tool/shell, deny") == "deny"


def test_one_users_check_does_not_change_anothers():
    policy = parse_policy({"p.csv": "p, role:staff, call, *, allow\ng, oidc:*@acme.example, role:staff"})
    asked = ["oidc:a@other.example", "oidc:b@acme.example", "oidc:a@other.example"]
    assert [policy.decide(Actor(who), "call", "tool/x", {}).effect for who in asked] == ["deny", "allow", "deny"]


@pytest.mark.parametrize("condition", ["args.missing > 1", "args.none > 1", "args.n + 1", "model.name == 'x'"])
def test_a_broken_condition_never_opens_anything(condition):
    args = {"none": None, "n": 1}
    assert effect(f"p, *, call, *, allow, {condition}", args=args) == "deny"
    assert effect(f"{OPEN}p, *, call, *, deny, {condition}", args=args) == "deny"
    assert effect(f"{OPEN}p, *, call, *, ask, {condition}", args=args) == "ask"


@pytest.mark.parametrize(
    ("condition", "args"),
    [
        ("args.a == 'hi!'", {"a": "hi!"}),
        ("args.a == 'a&&b'", {"a": "a&&b"}),
        ("args.a == 'r.x'", {"a": "r.x"}),
        ("args.a == 'task.nope'", {"a": "task.nope"}),
        ("args.a == 'x, y'", {"a": "x, y"}),
        ("args.items == 3", {"items": 3}),
        ("args.a == true", {"a": True}),
        ("args.a.exists(item, item.n > 1.5)", {"a": [{"n": 2}]}),
        ("args.a.trim().lowerAscii() == 'rm'", {"a": " RM "}),
        ("'app' in caller.roles && caller.name == 'app'", {}),
        ("now.getHours('Asia/Tokyo') == 9 && now.getHours() == 0 && now.getDayOfWeek() == 4", {}),
    ],
)
def test_a_condition_means_what_it_says(condition, args):
    assert effect(f"p, *, call, *, allow, {condition}", args=args, now=clock.to_datetime(0)) == "allow"


def test_a_remembered_answer_is_not_reused_for_other_facts():
    policy = parse_policy({"p.csv": f"{OPEN}p, *, call, *, deny, args.n > 1"})
    decisions = [policy.decide(Actor("app"), "call", "tool/x", {"args": {"n": n}}) for n in (1, 2, 1)]
    assert [(d.effect, d.rule.place) for d in decisions] == [
        ("allow", "p.csv:1"),
        ("deny", "p.csv:2"),
        ("allow", "p.csv:1"),
    ]


def test_a_star_never_grants_delegate_but_does_deny_it():
    assert effect(OPEN, "delegate", "executor/x") == "deny"
    assert effect("p, *, delegate, *, allow\np, *, *, executor/x, deny", "delegate", "executor/x") == "deny"


def test_a_team_may_be_written_with_its_prefix_in_a_read_rule():
    assert effect(f"{OPEN}p, *, read, spend/team:hr, deny", "read", "spend/hr") == "deny"


def test_another_teams_allow_does_not_apply_but_its_deny_does():
    rules = "p, team:a, call, tool/a*, allow\np, team:b, call, tool/b, allow\np, team:b, call, tool/a2, deny\n"
    policy = parse_policy({"p.csv": rules + "g, app, team:a\ng, app, team:b"})
    found = [policy.decide(Actor("app", team="a"), "call", f"tool/{name}", {}).effect for name in ("a1", "b", "a2")]
    assert found == ["allow", "deny", "deny"]


@pytest.mark.parametrize(
    ("text", "private"),
    [
        *((text, True) for text in ("127.0.0.1", "10.1.2.3", "0.0.0.0", "100.64.0.1", "169.254.1.1", "224.0.0.1")),
        *(
            (text, True)
            for text in ("::1", "::", "fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::")
        ),
        *((text, False) for text in ("93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822")),
    ],
)
def test_addresses_are_classified_without_a_socket(text, private):
    assert hosts.is_private(hosts.as_address(text)) is private
    assert hosts.is_metadata(ip_address(text)) is (text in ("169.254.1.1", "fe80::1"))


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("*", "10.0.0.1", "deny"),
        ("*.corp.example", "git.corp.example", "deny"),
        ("10.0.*", "10.0.example.com", "deny"),
        ("10.0.*", "10.0.0.1", "allow"),
        ("GIT.corp.example.", "git.corp.example", "allow"),
        ("[0:0::1]", "::1", "allow"),
    ],
)
def test_a_private_host_needs_a_rule_that_names_it(pattern, name, expected):
    assert (
        effect(f"{OPEN}p, *, connect, host/{pattern}, allow", "connect", f"host/{name}", host={"private": True})
        == expected
    )
