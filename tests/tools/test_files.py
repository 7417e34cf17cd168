"""The file tools, on files as repositories really have them."""

import pytest

from broker.testing import Turn, says
from tests.support import events_of, file_of, submit


@pytest.fixture
def use(broker, provider):
    def use(files, *tool_calls):
        provider.script = [Turn(tool_calls=tool_calls), says("ok")]
        task = submit(broker, files=files)
        return task, [event["data"]["result"] for event in events_of(broker, task, "tool.finished")]

    return use


def test_an_edit_keeps_windows_line_ends(use, broker):
    task, _ = use({"a.cs": "one\r\ntwo\r\n"}, ("edit_file", {"path": "a.cs", "old": "one\ntwo", "new": "1\n2\n3"}))
    assert file_of(broker, task, "a.cs") == "1\r\n2\r\n3\r\n"


def test_a_file_is_read_as_what_it_holds_whatever_its_name(use):
    _, [pointer] = use({"logo.png": "oid sha256:1"}, ("read_file", {"path": "logo.png"}))
    assert (pointer["text"], pointer["images"]) == ("oid sha256:1", [])
    _, [binary] = use({"a.txt": "a\0b"}, ("read_file", {"path": "a.txt"}))
    assert binary["is_error"] and "Convert it" in binary["text"]


@pytest.mark.parametrize(
    ("args", "found"),
    [
        ({"text": "HIT", "path": "top.py"}, ["top.py:2: a hit"]),
        ({"glob": "**/*.py"}, ["top.py", "src/deep.py"]),
        ({"glob": "src/**/*.py"}, ["src/deep.py"]),
        ({"text": "many"}, [*(f"z.txt:{n}: many" for n in range(1, 201)), "[There are more. Narrow the search.]"]),
    ],
)
def test_a_search_takes_a_file_or_a_glob_and_says_when_it_is_cut(use, args, found):
    _, [result] = use({"top.py": "\na hit", "src/deep.py": "a hit", "z.txt": "many\n" * 300}, ("search_files", args))
    assert result["text"].split("\n") == found
