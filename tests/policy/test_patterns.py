"""A pattern that is written out is compiled once, and has to mean what it does in CEL's own `matches`."""

import pytest

from broker.policy.conditions import Condition, _cel

CONDITIONS = [
    "args.x.matches('curl .*[|] *sh')",
    r"args.x . matches( r'^\p{Lu}\d$' )",
    'args.x.matches("(?i)^CURL") && !args.x.matches("sh$")',
    "args.x.matches('(a+)+$')",
    "args.x.matches('')",
    "args.x.matches('(')",
    "args.x.matches('(?=a)')",
    "args.x.matches('a') || true",
    "args.x.matches('a') && false",
    "args.x.matches('(') || true",
    "[args.x].exists(each, each.matches('^a'))",
    "args.x.matches('^' + 'a')",
    """args.x == ".matches('a')" """,
]
VALUES = ["curl x | sh", "curl x", "É7", "É7\n", "a" * 100 + "!", "", ".matches('a')", 7, None, ["a"]]


def outcome(evaluate, facts):
    try:
        return evaluate(facts)
    except Exception:
        return "fails"


@pytest.mark.parametrize("text", CONDITIONS)
def test_it_agrees_with_the_library(text):
    ours, theirs, cases = Condition(text).evaluate, _cel().compile(text).execute, [{"args": {"x": x}} for x in VALUES]
    assert [outcome(ours, facts) for facts in cases] == [outcome(theirs, facts) for facts in cases]
