"""Cached clones and setups, and a repository's own setup and checks, against a real git server."""

import pytest

from broker.cli import repos
from broker.config.load import load_config
from broker.workspaces.cache import Cache
from tests.ops.test_backup import command
from tests.support import events_of, eventually, file_of, submit
from tests.support.agents import shell_agent
from tests.workspaces.test_workspaces import LOOPBACK, changes, git, patch, remote, sandbox  # noqa: F401

# A follow-up's input comes after what was asked before.
SHELL = {"sh": shell_agent('eval "$(tail -n 1)"')}
# Each run leaves another number.
SETUP = "mkdir deps; cat /proc/sys/kernel/random/uuid > deps/run; echo kept > deps/lib"
NODE = {"node": {"setup": SETUP, "cache_key": ["lock"]}}


@pytest.fixture
def repo(remote):  # noqa: F811
    url, folder = remote
    commit(folder, {"lock": "1"})
    return f"{url}/repo", folder


def commit(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    git(folder, "add", ".")
    git(folder, "commit", "-m", "more")


def run_in(broker, source, work="cat deps/run", environment="node", **request):
    task = submit(broker, work, workspace=source | {"environment": environment}, **request)
    assert task["status"] == "succeeded", task["error"]
    return task


def test_a_setup_runs_again_only_when_its_key_changes_and_no_task_changes_anothers(start, repo):
    url, folder = repo
    broker, source = start(LOOPBACK, executors=SHELL, environments=NODE), {"git": url}
    first = run_in(broker, source, "cat deps/run; echo spoilt | tee deps/lib app.txt .git/HEAD >/dev/null")
    run_in(broker, source, files={"app.txt": "given"})
    submit(broker, "echo spoilt > lock", follows=first["id"], files={"deps/run": "given"})
    look = "cat deps/run deps/lib app.txt lock; git status --porcelain"
    assert run_in(broker, source, look)["output"] == f"{first['output']}\nkept\ntwo\n1?? deps/"
    commit(folder, {"app.txt": "three\n"})
    assert run_in(broker, source, "cat deps/run app.txt")["output"] == f"{first['output']}\nthree"
    commit(folder, {"lock": "2"})
    assert run_in(broker, source)["output"] != first["output"]


def test_only_the_default_branch_fills_a_teams_cache_and_an_upload_its_senders(start, repo):
    url, folder = repo
    broker = start(LOOPBACK, executors=SHELL, environments=NODE)
    git(folder, "switch", "-c", "branch")
    commit(folder, {"app.txt": "branch"})
    git(folder, "switch", "main")
    branch, upload = {"git": url, "ref": "branch"}, repos.source(str(folder), [])
    runs = [run_in(broker, branch), run_in(broker, {"git": url}, files={"extra": ""}), run_in(broker, upload)]
    runs += [run_in(broker, upload, by="other"), run_in(broker, {"git": url})]
    assert len({task["output"] for task in runs}) == 5
    assert run_in(broker, upload)["output"] == runs[2]["output"]
    assert run_in(broker, branch, by="other")["output"] == runs[4]["output"]


def test_access_is_checked_at_each_use(start, remote):  # noqa: F811
    url = f"{remote[0]}/private"
    credential = {"url": url, "for": ["app"], "token": "made-up-git-token"}
    broker = start(LOOPBACK, executors=SHELL, environments=NODE, git_credentials=[credential])
    run_in(broker, {"git": f"{url}/repo"})
    assert "git_credentials" in submit(broker, by="other", workspace={"git": f"{url}/repo"})["error"]


def test_a_setup_that_changes_a_file_outside_its_key_cannot_undo_a_later_commit(start, repo):
    url, folder = repo
    broker = start(LOOPBACK, executors=SHELL, environments={"node": NODE["node"] | {"setup": "echo set >> app.txt"}})
    assert run_in(broker, {"git": url}, "cat app.txt")["output"] == "two\nset"
    commit(folder, {"app.txt": "three\n"})
    assert run_in(broker, {"git": url}, "cat app.txt")["output"] == "three\nset"


def test_an_ended_task_keeps_no_copy_and_is_whole_without_the_cache(start, repo):
    broker = start(LOOPBACK, executors=SHELL, environments=NODE)
    config, checks = load_config(broker.config_path), [{"command": "grep kept deps/lib && echo spoilt > deps/lib"}]
    tasks = [run_in(broker, {"git": repo[0]}, "echo new > app.txt", checks=checks) for _ in range(2)]
    places = [*config.data_dir.glob("*/task_*/deps/lib"), *config.data_dir.glob("cache/*/files/deps/lib")]
    assert len(places) == 5
    eventually(lambda: len({place.stat().st_ino for place in places}) == 1)

    Cache(config).forget(tasks[0]["id"])
    assert not list(config.data_dir.glob("cache/*"))
    assert changes(broker, tasks[1]) == {"app.txt": "changed"} and b"+new" in patch(broker, tasks[1])
    follow_up = submit(broker, "cat deps/lib app.txt; echo mine > deps/lib", follows=tasks[1]["id"], checks=[])
    assert follow_up["output"] == "kept\nnew"
    assert file_of(broker, tasks[0], "deps/lib") == "kept\n"


def test_a_backup_has_ended_tasks_whole_without_the_cache(start, repo, tmp_path):
    old = start(LOOPBACK, executors=SHELL, environments=NODE, database=None)
    tasks = [run_in(old, {"git": repo[0]}, "echo new > app.txt") for _ in range(2)]
    eventually(lambda: not list(load_config(old.config_path).data_dir.glob("scratch/*")))
    assert command(old, "backup", tmp_path / "saved")["tasks"] == 2
    new = start(LOOPBACK, executors=SHELL, environments=NODE, database=None)
    new.stop()
    assert command(new, "restore", tmp_path / "saved")["tasks"] == 2
    new.start()
    assert submit(new, "cat deps/lib; echo mine > deps/lib", follows=tasks[1]["id"])["output"] == "kept"
    assert file_of(new, tasks[0], "deps/lib") == "kept\n" and b"+new" in patch(new, tasks[0])


def test_a_cluster_uses_the_cache_and_keeps_the_task_in_its_bucket(start, backend, repo):
    broker = start(LOOPBACK, executors=SHELL, environments=NODE, **backend("cluster"))
    first, second = (run_in(broker, {"git": repo[0]}, "cat deps/run; echo new > app.txt") for _ in range(2))
    assert first["output"] == second["output"] and b"+new" in patch(broker, second)
    assert submit(broker, "cat deps/lib app.txt", follows=second["id"])["output"] == "kept\nnew"


def test_the_cache_keeps_to_its_size_by_dropping_what_was_used_longest_ago(start, tmp_path):
    cache = Cache(load_config(start(cache={"max_mb": 1}).config_path))
    for key, size in (("a", 400_000), ("b", 400_000), ("c", 400_000), ("huge", 2**21)):
        (source := tmp_path / key).mkdir()
        (source / "file").write_bytes(b"x" * size)
        cache.put(key, {}, source, ["file"], "task")
        assert cache.take("a", cache.note("a"), tmp_path / f"after-{key}")
    assert [key for key in ("a", "b", "c", "huge") if cache.note(key)] == ["a", "c"]


OWN = """\ufeffsetup: ls > listed\r
checks:\r
  - command: grep -q fixed app.txt\r
"""


def test_a_repositorys_own_setup_and_checks_come_from_its_default_branch_once_for_a_thread(start, repo):
    url, folder = repo
    git(folder, "switch", "-c", "branch")
    commit(folder, {".harness-broker.yaml": "setup: touch from-branch"})
    git(folder, "switch", "main")
    commit(folder, {".harness-broker.yaml": OWN})
    rule = "p, other, call, tool/shell, deny, args.command.contains('grep')"
    broker = start(LOOPBACK + rule, executors=SHELL, environments={"own": {"from_repository": True}, "plain": {}})
    assert run_in(broker, {"git": url}, "ls", "plain")["output"] == "app.txt\nlock\nsecret.txt"

    source, work = {"git": url, "ref": "branch", "hidden": ["secret.txt"]}, "cat listed; echo fixed > app.txt"
    task = run_in(broker, source, work, "own", checks=[{"file_exists": "listed"}])
    assert (task["output"], task["outcome"]) == ("app.txt\nlisted\nlock", "verified")
    assert [check["kind"] for check in task["checks"]] == ["file_exists", "command"]
    assert events_of(broker, task, "task.workspace_ready")[0]["data"]["stated"]["setup"] == "ls > listed"
    own = {"git": url, "environment": "own"}
    assert "asks to run `grep -q fixed" in submit(broker, "true", by="other", workspace=own)["error"]

    commit(folder, {".harness-broker.yaml": "check: []"})
    undone = submit(broker, "echo > app.txt; echo > .harness-broker.yaml", follows=task["id"], checks=[], repairs=0)
    assert undone["stop_reason"] == "check_failed"
    assert ".harness-broker.yaml on the repository's default branch" in submit(broker, "true", workspace=own)["error"]
