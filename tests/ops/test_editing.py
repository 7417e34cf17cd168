"""Writing `budgets.yaml` as people keep it."""

from types import SimpleNamespace

import pytest

from broker.config.limits import BudgetConfig
from broker.config.load import read_budgets
from broker.ops import editing

KEPT = """\
# Agreed for 2027
one:  # the first
  for: "label:tag=#1"
  limit_usd: 10  # says the CFO

# About two
two:
  for: "*"
  limit_usd: 20

# About three
three: {for: "*", limit_usd: 30}  # for now
"""
NEW = BudgetConfig.model_validate({"for": "ann", "limit_usd": 5})
LINE = '{for: "ann", limit_usd: 5, per: month, timezone: UTC}'


def edited(folder, content, name, budget):
    (path := folder / "budgets.yaml").write_bytes(content)
    editing.write(editing.budgets_contents(SimpleNamespace(folder=folder), name, budget))
    return path.read_bytes() if path.exists() else None


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize(
    ("name", "budget", "expected"),
    [
        ("one", NEW, f"# Agreed for 2027\none: {LINE}  # the first  # says the CFO\n" + KEPT.partition("CFO\n")[2]),
        ("two", None, KEPT.replace('two:\n  for: "*"\n  limit_usd: 20\n', "")),
        ("2027", NEW, f'{KEPT}"2027": {LINE}\n'),
    ],
)
def test_only_the_budgets_own_lines_change(tmp_path, encoding, line_end, name, budget, expected):
    before, after = (text.replace("\n", line_end).encode(encoding) for text in (KEPT, expected))
    assert edited(tmp_path, before, name, budget) == after


@pytest.mark.parametrize(
    "content",
    [
        b'# Why\none: &usual {for: "*", limit_usd: 20}\ntwo: *usual\n',
        b'{"one": {"for": "*", "limit_usd": 1}, "two": {"for": "*", "limit_usd": 20}}  # Why',
        b'---\n  two: {for: "*", limit_usd: 20}  # Why\n...\n',
        '# Why\r\ntwo: {for: "*", limit_usd: 20}'.encode("utf-16"),
    ],
)
def test_other_budgets_and_comments_survive_any_layout(tmp_path, content):
    assert b"# Why" in edited(tmp_path, content, "one", NEW)
    assert {name: budget.limit_usd for name, budget in read_budgets(tmp_path).items()} == {"one": 5, "two": 20}


def test_comments_outlast_the_last_budget(tmp_path):
    assert edited(tmp_path, f"# old: {LINE}\none: {LINE}\n".encode(), "one", None) == f"# old: {LINE}\n".encode()
    assert read_budgets(tmp_path) == {}
