"""Damaged files, and odd text from agents."""

import re
from contextlib import suppress
from decimal import Decimal
from html.parser import HTMLParser

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from markupsafe import Markup

from broker.cli.invoice import Layout, read_invoice
from broker.config.load import read_budgets
from broker.config.markdown import read_markdown
from broker.console import answers, diffs, highlighting
from broker.errors import SetupError
from broker.forges import markdown
from broker.policy import Actor
from broker.policy.detectors import DETECTORS
from broker.policy.load import parse_policy
from broker.services.diffs import unified
from broker.sessions.known_tools import as_shared
from tests.e2e.fuzz import edited, fuzz

POLICY = """p, *, call, tool/*, allow
p, ann, call, tool/rm, deny, "args.path in ['a', 'b']"
g, ann, team:x
"""


@fuzz
@given(edited(POLICY, "\"',;\t\r\n #*\\\0\ufeff\xa0\u2028\u201cPx()["))
def test_a_damaged_policy_is_refused_by_line_or_keeps_every_rule(text):
    try:
        policy = parse_policy({"p.csv": text})
    except SetupError as error:
        assert str(error).startswith("p.csv:")
        return
    written = [
        line for line in text.replace("\r", "\n").split("\n") if "deny" in re.sub(r"(^|[\s,;\"\ufeff])#.*", "", line)
    ]
    assert len([rule for rule in policy.rules if rule.effect == "deny"]) >= len(written)
    assert policy.decide(Actor("ann"), "call", "tool/rm", {"args": {}}).effect in ("allow", "deny")


INVOICE = 'date,model,cost,currency\n2027-01-02,gpt,"1,234.50",USD\n13/01/2027,gpt,-2e1,USD\n45000,o3,(3.00),$\n'
EXPORT = """Costs for January
start_time;line_item;amount_value
1799020800;gpt, input;0E-6176
2027-01-05T23:30:00-08:00;o3;1.234,5
9 Jan 2027;;
Total;;1234,5
"""


@fuzz
@given(
    st.sampled_from([INVOICE, EXPORT]).flatmap(
        lambda text: edited(text, "\"',;.\t\r\n -+/:0129eE()$%\0\xa0\u0663\xb2TZ")
    )
)
def test_a_damaged_invoice_is_refused_or_gives_finite_amounts(tmp_path, text):
    (tmp_path / "invoice.csv").write_text(text, "utf-8")
    with suppress(SetupError):
        assert all(Decimal(line["cost_usd"]).is_finite() for line in read_invoice(tmp_path / "invoice.csv", Layout()))


YAML_PIECES = [
    *"\"':,{}[]&*!|>?%#-.0e9 \t\n\0",
    "!!set ",
    "!!int ",
    "!!bool ",
    "<<: ",
    ".inf",
    ".nan",
    "2027-13-01",
    "../",
]
BUDGETS = """\
support: {for: "team:support", limit_usd: 1500.50, per: week, timezone: Europe/Berlin}
people:
  for: "*"
  each: principal
  limit_usd: 20
"""


@fuzz
@given(edited(BUDGETS, YAML_PIECES))
@example("support: !!bool x")
def test_damaged_budgets_are_refused_by_name_or_can_be_saved_again(tmp_path, text):
    (path := tmp_path / "budgets.yaml").write_text(text, "utf-8")
    try:
        budgets = read_budgets(tmp_path)
    except SetupError as error:
        assert str(error).startswith(str(path))
        return
    for budget in budgets.values():
        path.write_text(f"again: {{{budget.as_text()}}}", "utf-8")
        assert read_budgets(tmp_path) == {"again": budget}


@fuzz
@given(edited("---\nname: sums\ndescription: Adds up.\nfields: {a: [1, 2]}\n---\nRun it.\n", YAML_PIECES))
@example("---\nname: !!bool x\n---\n")
def test_damaged_front_matter_is_refused_by_name_or_is_a_mapping(tmp_path, text):
    (path := tmp_path / "SKILL.md").write_text(text, "utf-8")
    try:
        assert isinstance(read_markdown(path)[0], dict)
    except SetupError as error:
        assert str(error).startswith(str(path))


@pytest.fixture
def page():
    with highlighting.one_page():
        yield


def lines_of(diff):
    return [line._replace(text=Markup(line.text).unescape()) for file in diffs.by_file(diff) for line in file.lines()]


LINES = st.lists(st.sampled_from(["a", "b", "", "+++ b/x", "--- a", "@@ -1 +1 @@", "diff --git a b", "\r", "\\"]))


@fuzz
@given(LINES, LINES)
def test_each_line_of_a_diff_is_shown_under_its_own_number(page, old, new):
    diff = unified("a\n.txt", *("".join(f"{line}\n" for line in lines) for lines in (old, new)))
    shown = lines_of(diff)
    for line in shown:
        assert not line.old or old[line.old - 1] == line.text[1:]
        assert not line.new or new[line.new - 1] == line.text[1:]
    assert sum((line.kind == "added") - (line.kind == "removed") for line in shown) == len(new) - len(old)


PATCH = 'diff --git "a/\\303\\274" "b/\\303\\274"\nnew file mode 100644\n--- /dev/null\n+++ b/a\n@@ -0,0 +1 @@\n+one\n'


@fuzz
@given(edited(PATCH, [*'\\"@+- \nxuN{é\u0663', "9" * 5000, "\\ud800"]))
@example(PATCH.replace("+1", "+" + "9" * 5000))
def test_a_damaged_patch_is_still_shown(page, text):
    patch = f"diff --git a/b b/b\n@@ -0,0 +1 @@\n+first\n{text}"
    assert lines_of(patch)[1].text == "+first"
    assert all(not re.search("[\ud800-\udfff]", file.path) for file in diffs.by_file(patch))


ANSWER = "# A\n\n[a](https://a.example) <b>b</b> ![c](https://c.example)\n\n"
ANSWER += "| a | b |\n|:-|-:|\n| `1` | *2* |\n\n```js\nx\n```\n"
MARKUP = [*"<>[]()!`*_|\\\"'&#:\n\r\t\0 ", "javascript:", "<script>", "<img src=x>", "&#x3c;", "```", "~~~", "\u2028"]
SAFE_TAGS = {"p", "a", "br", "hr", "em", "strong", "s", "code", "pre", "blockquote", "ul", "ol", "li"}
SAFE_TAGS |= {"div", "span", "button"}
SAFE_TAGS |= {"table", "thead", "tbody", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))}
SAFE_ATTRIBUTES = {"href", "title", "class", "tabindex", "start", "type", "data-copy"}


@fuzz
@given(edited(ANSWER, MARKUP))
def test_an_answer_brings_no_markup_of_its_own_to_a_page_or_a_forge(page, text):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag in SAFE_TAGS and dict(attributes).keys() <= SAFE_ATTRIBUTES
            # An empty link leads to the page itself.
            assert (dict(attributes).get("href") or "http:").lower().startswith(("http:", "https:", "mailto:"))

    Page().feed(str(answers.as_html(text)))
    assert [token.type for token in MarkdownIt().parse(markdown.block(text))] == ["fence"]
    [_, line, _] = MarkdownIt().parse(markdown.code(text))
    assert [token.type for token in line.children] == ["code_inline"]


SENSITIVE = {
    "card": "4111 1111 1111 1111",
    "iban": "DE89 3704 0044 0532 0130 00",
    "us_ssn": "078-05-1121",
    "credentials": "ghp_" + "q7Lm2Xv9Tz4K" * 3,
}


@fuzz
@given(edited(" ".join(SENSITIVE.values()), "019AZaz -_.\n\0\u0663\xa0"))
def test_damaged_data_hides_nothing_on_the_next_line_from_a_detector(text):
    for name, whole in SENSITIVE.items():
        assert DETECTORS[name].is_in(f"{text}\n{whole}\n{text}")


SCRIPT = (
    """await tools.apply_patch('*** Add File: a\\n+\\u{1F600}'); tools.shell({command: [`sh`, "-c", "ls"], n: 1_0})"""
)


@fuzz
@given(edited(SCRIPT, [*"\\\"'`{}[](),:/*$\n u0", "\\ud800", "\\u{FFFFF}", "1e999", "NaN", "tools."]))
def test_a_damaged_script_hides_no_later_call(text):
    found = as_shared("exec", {"input": f'{text}\ntools.exec_command({{cmd: "rm -rf ."}})'})
    assert ("shell", {"command": "rm -rf ."}) in found
