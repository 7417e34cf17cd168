"""A follow-up goes on with the files, the checks and the model of the tasks before it."""

import subprocess

import pytest

from broker.testing import calls, says
from tests.support import PRICE, ended, file_of, items, need_sandbox, submit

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


def writes(path, content):
    return calls("write_file", {"path": path, "content": content})


def play(broker, provider, *turns, **request):
    script = iter([*turns, *[says("ok")] * 3])
    provider.script = lambda asked: next(script)
    return submit(broker, repairs=0, **request)


def kinds(task):
    return [(check["kind"], check["passed"]) for check in task["checks"]]


def test_checks_on_the_workspace_carry_on_and_those_on_the_answer_do_not(broker, provider):
    need_sandbox()
    checks = [{"command": "grep -q fixed code"}, {"file_exists": "code"}, {"unchanged": ["tests"]}, {"contains": "42"}]
    failed = play(broker, provider, files={"code": "bug", "tests/a": ""}, checks=checks)
    idle = play(broker, provider, follows=failed["id"])
    assert (idle["outcome"], kinds(idle)) == (
        "rejected",
        [("command", False), ("file_exists", True), ("unchanged", True)],
    )
    question = play(broker, provider, follows=idle["id"], mode="ask")
    assert (question["outcome"], kinds(question)) == ("unverified", [])
    fixed = play(broker, provider, writes("code", "fixed"), follows=question["id"], checks=[{"contains": "ok"}])
    assert (fixed["outcome"], len(fixed["checks"])) == ("verified", 4)


@pytest.mark.parametrize(("own", "run"), [([{"file_exists": "b"}], [("file_exists", True)]), ([], [])])
def test_a_follow_ups_own_checks_replace_them(broker, provider, own, run):
    failed = play(broker, provider, files={"b": ""}, checks=[{"file_exists": "a"}])
    assert kinds(play(broker, provider, follows=failed["id"], checks=own)) == run


def test_they_carry_on_through_the_openai_api(broker, provider):
    provider.script = [says("ok")]
    client, options = broker.client("app"), {"checks": [{"file_exists": "a"}], "repairs": 0}
    client.post("/openai/v1/responses", json={"model": "auto", "input": "Write a.", "broker": options})
    [failed] = items(client, "/v1/tasks")
    client.post("/openai/v1/responses", json={"model": "auto", "input": "Again.", "broker": {"follows": failed["id"]}})
    assert [task["outcome"] for task in items(client, "/v1/tasks")] == ["rejected", "rejected"]


def test_the_model_carries_on_as_a_preference(start, provider):
    models = {name: {"provider": "scripted", "name": f"scripted-{name}", "price": PRICE} for name in ("fast", "big")}
    broker = start("p, *, call, model/big, deny, 'pii' in task.data", models=models)
    earlier = play(broker, provider, model="big")
    assert play(broker, provider, follows=earlier["id"])["model"] == "big"
    assert play(broker, provider, follows=earlier["id"], data=["pii"])["model"] == "fast"


def test_the_patch_of_a_thread_applies_to_what_the_thread_began_with(broker, provider, tmp_path):
    began = {"a": "1\n", "locked": "1\n", "secret": "1\n", "undone": "1\n"}
    task = play(broker, provider, writes("a", "2\n"), writes("locked", "2\n"), writes("undone", "2\n"), files=began)
    rules = {"read_only": ["locked"], "hidden": ["secret"]}
    task = play(broker, provider, writes("undone", "1\n"), follows=task["id"], workspace=rules, files={"given": "2\n"})
    task = play(broker, provider, writes("a", "3\n"), writes("new", "3\n"), follows=task["id"])
    (repo := tmp_path / "repo").mkdir()
    for path, text in began.items():
        (repo / path).write_text(text)
    patch = broker.client("app").get(f"/v1/tasks/{task['id']}/patch?since=thread").content
    subprocess.run(["git", "apply"], input=patch, cwd=repo, check=True)
    expected = began | {"a": "3\n", "locked": "2\n", "given": "2\n", "new": "3\n"}
    assert {path.name: path.read_text() for path in repo.iterdir()} == expected
    assert b"locked" not in broker.client("app").get(f"/v1/tasks/{task['id']}/patch").content
