"""An agent's text, code and diffs as HTML."""

import re

import pytest
from markupsafe import Markup

from broker.console import highlighting
from broker.console.answers import as_html
from broker.console.diffs import by_file


@pytest.fixture(autouse=True)
def one_page(monkeypatch):
    monkeypatch.setattr(highlighting, "PAGE_S", 60)
    with highlighting.one_page():
        yield


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)>",
        "![x](https://elsewhere.example/?secret)",
        "[x](javascript:alert(1)) [y](/sign-out) [z](data:text/html,a)",
        '```"><img src=x>\na\n```',
        "```html\n<img src=x>\n```",
        "```no-such-language\n<img src=x>\n```",
        "    <img src=x>",
        '["<img src=x>"]',
        "a\n\n" + "<img src=x>" * 5000,
    ],
    ids=range(9),
)
def test_an_answer_fetches_and_runs_nothing(text):
    html = as_html(text)
    assert "<img" not in html and html.count("href=") == html.count('href="https://')


def test_json_keeps_its_digits_and_no_answer_makes_a_huge_page():
    assert '89014103211118510720</span>,\n  <span class="number">1.10' in as_html("[89014103211118510720,1.10]")
    wide_tables = ("|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200 + "\n") * 30
    references = f"[a]: https://a.example/{'a' * 20_000}\n\n" + "[a] " * 5000
    for text in (wide_tables, references, "[" * 20_000 + "]" * 20_000, "[" * 900 + "1," * 20_000 + "1" + "]" * 900):
        assert len(as_html(text)) < 300_000


def test_a_long_answer_starts_as_markdown_and_goes_on_plain():
    start, _, rest = as_html("".join(f"**{number}**\n\n" for number in range(10_000))).partition("The rest")
    assert start.count("<strong>") + rest.count("**") // 2 == 10_000 and start.count("<strong>") > 4000


@pytest.mark.parametrize("name", ["python", "a.rs", "Makefile", "console", "raw", "robotframework", "a.unknown"])
def test_colour_changes_no_character(name):
    text = '\ufeff\n\tif a < "é" &amp; 1:\r\n  # \x00\x0c\u2028 \n\n'
    lines = highlighting.lines(name, text)[0]
    assert [Markup(re.sub("<.*?>", "", line)).unescape() for line in lines] == text.split("\n")


def test_a_lexer_that_runs_away_is_stopped_and_other_code_is_still_coloured():
    slow = "<" * 48_000
    assert highlighting.highlighted(slow, "perl") == Markup.escape(slow)
    assert highlighting.highlighted("pass", "py") == '<span class="keyword">pass</span>'


def test_a_page_that_is_out_of_time_leaves_code_plain_for_now(monkeypatch):
    monkeypatch.setattr(highlighting, "PAGE_S", 1e-9)
    for expected in ([True, False], [True, True]):
        with highlighting.one_page():
            assert ["span" in highlighting.highlighted(code, "py") for code in ("771", "772")] == expected


def test_a_diff_is_split_by_file_and_numbered():
    diff = 'diff --git "a/\\303\\244 b" "b/\\303\\244 b"\n--- x\n+++ x\n@@ -7,2 +9,2 @@\n same\n-old\n+diff --git a b\n'
    changed, binary = by_file(diff + "diff --git a/c d.png b/c d.png\nnew file mode 100644\nGIT binary patch\nzabc\n")
    assert changed.path == "ä b" and [line[2:] for line in changed.lines()[1:]] == [(7, 9), (8, None), (None, 10)]
    assert (binary.path, binary.notes, binary.lines()) == ("c d.png", ["added", "binary"], [])


def test_each_side_of_a_diff_is_coloured_by_itself():
    head = "--- a/a.py\n+++ b/a.py\n@@ -1,2 +1,2 @@\n"
    first, second = by_file(head + '-a = """x\n+a = """y\n pass"""\n\\ No newline\n' + "diff b\n@@ -0,0 +1 @@\n+<\n")
    assert first.lines()[3].text.startswith(' <span class="string">pass') and first.lines()[4].text == "\\ No newline"
    assert (first.count("+"), first.count("-"), second.path, second.lines()[1].text) == (1, 1, "b", "+&lt;")


def test_lines_that_look_like_a_files_heading_are_changes_like_any_other():
    [file] = by_file("--- a/a\n+++ b/a\n@@ -1 +1 @@\n--- a/b\n+++ b/b\n")
    assert [line.kind for line in file.lines()] == ["hunk", "removed", "added"]
