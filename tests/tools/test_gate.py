import os
import resource

import pytest

from broker.testing import Turn, calls, says
from tests.support import ended, file_of, items, need_sandbox, refresh, submit


@pytest.fixture
def use(provider):
    """Has the model make these calls, one a step, and returns the task and their results."""

    def use(broker, *steps, **request):
        provider.script = [*(calls(tool, args) for tool, args in steps), says("ok")]
        task = submit(broker, **request)
        return task, [text.partition("\n")[2].rpartition("\n")[0] for text in provider.asked[-1].tool_results]

    return use


def test_the_file_tools_do_their_jobs(broker, use):
    task, results = use(
        broker,
        ("write_file", {"path": "new/b.txt", "content": "one\ntwo\n"}),
        ("edit_file", {"path": "a.txt", "old": "red", "new": "blue"}),
        ("read_file", {"path": "new/b.txt", "line": 2}),
        ("search_files", {"text": "BLUE"}),
        ("search_files", {"glob": "b.*"}),
        files={"a.txt": "a red\r\ndoor"},
    )
    assert results[2:] == ["two\n", "a.txt:1: a blue\r", "new/b.txt"]
    assert file_of(broker, task, "a.txt") == "a blue\r\ndoor"


@pytest.mark.parametrize(
    ("tool", "args", "said"),
    [
        ("read_file", {"path": "../../broker.db"}, "outside the workspace"),
        ("write_file", {"path": "/tmp/x", "content": ""}, "outside the workspace"),
        ("read_file", {"path": "missing"}, "no such file"),
        ("read_file", {"path": "."}, "not a regular file"),
        ("read_file", {"file": "a.txt"}, "path: Field required"),
        ("edit_file", {"path": "a.txt", "old": "o", "new": ""}, "2 times"),
        ("read_fil", {}, "Did you mean 'read_file'"),
    ],
)
def test_a_bad_call_is_explained_to_the_model(broker, use, tool, args, said):
    task, [result] = use(broker, (tool, args), files={"a.txt": "door"})
    assert said in result
    assert task["status"] == "succeeded"


def test_no_spelling_of_a_path_and_no_other_tool_gets_round_a_rule(start, use):
    rules = (
        "p, *, call, tool/write_file, deny, args.path == 'a.txt'\np, *, call, tool/read_file, deny, args.path == '.env'"
    )
    broker = start(rules)
    task, results = use(
        broker,
        *(("write_file", {"path": path, "content": "x"}) for path in ("./a.txt", "x/../a.txt", "/workspace/a.txt")),
        ("edit_file", {"path": "a.txt", "old": "door", "new": "x"}),
        ("search_files", {"text": "hunter"}),
        files={"a.txt": "door", ".env": "hunter2"},
    )
    assert all("Policy does not allow" in result for result in results[:4])
    assert "hunter2" not in results[4]
    assert file_of(broker, task, "a.txt") == "door"


def test_a_symlink_is_never_followed(broker, use, tmp_path):
    need_sandbox()
    (tmp_path / "outside").write_text("hunter2")
    task, results = use(
        broker,
        ("shell", {"command": f"ln -s {tmp_path}/outside file; ln -s {tmp_path} folder; mkfifo pipe"}),
        ("read_file", {"path": "file"}),
        ("write_file", {"path": "folder/outside", "content": "x"}),
        ("read_file", {"path": "pipe"}),
        ("search_files", {"text": "hunter"}),
    )
    assert ["symbolic link" in result for result in results[1:3]] == [True, True]
    assert "hunter2" not in str(results)
    assert file_of(broker, task, "file") is file_of(broker, task, "folder/outside") is None
    assert (tmp_path / "outside").read_text() == "hunter2"


def test_the_shell_sees_only_its_workspace(broker, use, monkeypatch):
    need_sandbox()
    monkeypatch.setenv("MADE_UP_MARKER", "visible")
    _, results = use(
        broker,
        ("shell", {"command": "cat a.txt; echo oops >&2; exit 3"}),
        ("shell", {"command": "env; cat /proc/*/environ"}),
        ("shell", {"command": f"cat {broker.config_path}; touch /usr/x"}),
        ("shell", {"command": f"echo > /dev/tcp/127.0.0.1/{broker.port}"}),
        ("shell", {"command": "sleep 600", "timeout_s": 0.2}),
        ("shell", {"command": "yes"}),
        files={"a.txt": "door\n"},
    )
    assert results[0].startswith("door\noops\n")
    assert "exit code 3" in results[0]
    assert "MADE_UP_MARKER" not in results[1]
    assert "No such file" in results[2]
    assert "Read-only" in results[2]
    assert "refused" in results[3]
    assert "stopped after 0.2 s" in results[4]
    assert "max_output_mb" in results[5]
    assert not os.path.exists("/usr/x")


def test_a_call_that_the_cap_cut_off_never_runs(broker, provider):
    provider.script = [Turn(tool_calls=[("write_file", {"path": "a", "content": ""})], output_tokens=10**5), says("ok")]
    assert file_of(broker, submit(broker), "a") is None
    assert "cut off" in provider.asked[1].tool_results[0]


def test_an_asked_call_waits_and_runs_once_approved(start, use):
    broker = start("p, *, call, tool/write_file, ask")
    task, _ = use(broker, ("write_file", {"path": "a", "content": "x"}))
    assert (task["waiting_for"], file_of(broker, task, "a")) == ("approval", None)
    [approval] = items(broker.client("lead"), "/v1/approvals")
    assert approval["args"] == {"path": "a", "content": "x"}
    statuses = [
        broker.client(by).post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"}).status_code
        for by in ("app", "other", "lead", "lead")
    ]
    assert statuses == [403, 404, 200, 409]
    assert refresh(broker, task)["status"] == "succeeded"
    assert file_of(broker, task, "a") == "x"


def test_an_asked_submission_spends_nothing_until_it_is_decided(start, provider):
    broker = start("p, *, submit, kind/*, ask")
    task = submit(broker)
    answer = {"decision": "deny", "reason": "Too dear."}
    broker.client("lead").post(f"/v1/approvals/{task['waiting']['approval_id']}", json=answer)
    task = refresh(broker, task)
    assert (task["stop_reason"], task["error"], provider.asked) == ("denied", "lead refused this: Too dear.", [])


def test_every_wait_expires(start):
    broker = start("p, *, submit, kind/*, ask", max_wait_s=0.1)
    assert ended(broker, submit(broker))["stop_reason"] == "expired"
    assert items(broker.client("lead"), "/v1/approvals") == []


def test_an_edit_keeps_the_files_mode_and_one_that_cannot_be_written_loses_nothing(start, use):
    need_sandbox()
    broker = start(own_process=True)
    resource.prlimit(broker.process.pid, resource.RLIMIT_FSIZE, (8 * 2**20, 8 * 2**20))
    task, results = use(
        broker,
        ("shell", {"command": "chmod +x a"}),
        ("edit_file", {"path": "a", "old": "red", "new": "blue"}),
        ("edit_file", {"path": "a", "old": "#", "new": "#" * 1000, "replace_all": True}),
        ("shell", {"command": "ls -A; ./a"}),
        files={"a": "echo red " + "#" * 10_000},
    )
    assert ("too large" in results[2], results[3]) == (True, "a\nblue\n")
    assert file_of(broker, task, "a") == "echo blue " + "#" * 10_000
