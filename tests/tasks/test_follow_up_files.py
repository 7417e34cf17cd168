"""A follow-up starts with the files of the tasks before it, whatever became of them."""

import pytest

from broker.testing import calls, says
from tests.support import ended, file_of, items, need_sandbox, submit

ASK = "p, *, submit, kind/held, ask"


@pytest.fixture
def first(start, provider):
    provider.script = [calls("write_file", {"path": "made", "content": "1"}), says("ok")]
    broker = start(ASK)
    task = submit(broker, files={"given": "1"})
    provider.script = [says("ok")]
    return broker, task


def test_looking_at_one_before_it_starts_loses_nothing(first):
    broker, earlier = first
    task = submit(broker, kind="held", follows=earlier["id"], files={"new": "2"})
    for part in ("files", "patch"):
        assert broker.client("app").get(f"/v1/tasks/{task['id']}/{part}").is_success
    [approval] = items(broker.client("lead"), "/v1/approvals")
    broker.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"})
    ended(broker, task)
    assert [file_of(broker, task, path) for path in ("given", "made", "new")] == ["1", "1", "2"]


def test_one_that_never_started_passes_the_files_on(first):
    broker, earlier = first
    unstarted = submit(broker, kind="held", follows=earlier["id"], files={"given": "2", "new": "2"})
    broker.client("app").post(f"/v1/tasks/{unstarted['id']}/cancel")
    task = submit(broker, follows=unstarted["id"], files={"new": "3"})
    assert [file_of(broker, task, path) for path in ("given", "made", "new")] == ["2", "1", "3"]


def test_a_change_that_a_check_forbade_is_not_passed_on_to_be_verified(broker, provider):
    edits = [calls("write_file", {"path": path, "content": "2"}) for path in ("tests/a", "tests/new", "code")]
    provider.script = [*edits, says("ok")]
    guarded = {"checks": [{"unchanged": ["tests/**"]}], "repairs": 0}
    rejected = submit(broker, files={"tests/a": "1"}, **guarded)
    task = submit(broker, follows=rejected["id"], **guarded)
    assert (rejected["outcome"], task["outcome"]) == ("rejected", "verified")
    assert [file_of(broker, task, path) for path in ("tests/a", "tests/new", "code")] == ["1", None, "2"]


@pytest.mark.parametrize(("max_steps", "stop_reason"), [(1, "max_steps"), (2, "check_failed")])
def test_a_change_that_policy_forbids_is_not_passed_on(start, provider, max_steps, stop_reason):
    need_sandbox()
    provider.script = [calls("shell", {"command": "echo 2 | tee 'keep*' keep*x"}), says("ok")]
    broker = start("p, *, call, tool/write_file, deny, args.path == 'keep*' && executor.name == 'loop'")
    failed = submit(broker, files={"keep*": "1"}, limits={"max_steps": max_steps})
    provider.script = [says("ok")]
    task = submit(broker, follows=failed["id"])
    assert (failed["stop_reason"], task["status"]) == (stop_reason, "succeeded")
    assert [file_of(broker, task, path) for path in ("keep*", "keep*x")] == ["1", "2\n"]
