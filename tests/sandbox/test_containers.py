"""What containers do beyond the conformance suite, under real Podman."""

import json
import os
import subprocess
import sys

import pytest

from broker.routing.executors import adapter_class
from broker.sandbox import staging
from broker.sandbox.container.arguments import DEFAULT_IMAGE
from broker.testing import calls, says
from tests.support import PRICE, ended, eventually, file_of, need, need_sandbox, submit
from tests.support.agents import shell_agent
from tests.support.podman import IMAGE, podman
from tests.workspaces.test_workspaces import remote  # noqa: F401

SHELL = {"sh": shell_agent('eval "$(cat)"')}
MODELS = {"claude-code": "claude-haiku-4-5", "codex": "gpt-5.5", "gemini-cli": "gemini-3.8-flash"}
MODELS |= {"opencode": "scripted-1", "pi": "scripted-1"}


def running():
    return podman("ps", "--all", "--quiet").split()


@pytest.fixture(scope="module")
def toolchain(containers):
    """An image with a program of its own, which only its PATH leads to."""
    script = "mkdir /opt/bin; printf '#!/bin/sh\necho built' > /opt/bin/build; chmod +x /opt/bin/build"
    podman("run", "--name", "draft", "--network", "none", IMAGE, "sh", "-c", script)
    podman("commit", "--change", "ENV PATH=/opt/bin:/usr/bin:/bin", "--change", "USER 7", "draft", "localhost/tools")
    podman("rm", "draft")
    return "localhost/tools"


@pytest.mark.parametrize(("adapter", "model"), MODELS.items())
def test_a_pinned_agent_works_in_a_plain_image_and_obeys_the_gate(start, provider, containers, adapter, model):
    need((agent := adapter_class(adapter)()).problem())
    broker = start(
        "p, *, call, tool/shell, deny, args.command.contains('denied')\n",
        api=agent.apis[0],
        models={"fast": {"provider": "scripted", "name": model, "price": PRICE}},
        executors={"agent": {"adapter": adapter, "model": "fast"}},
        sandbox=containers,
    )
    commands = ["touch denied", "ls /run/broker > seen"]
    provider.script = lambda asked: (
        calls(*agent.rehearsal("shell", {"command": commands.pop(0)}, asked.tools)) if commands else says("Done.")
    )
    task = submit(broker, wait=150)
    assert (task["output"], task["changed_files"]) == ("Done.", ["seen"]), task["error"]
    assert "program" in file_of(broker, task, "seen")


def test_an_environments_image_serves_its_setup_its_agent_and_its_checks(start, toolchain):
    need_sandbox()
    broker = start(executors=SHELL, environments={"tools": {"image": toolchain, "setup": "build > made"}})
    task = submit(broker, "cat made; build", workspace={"environment": "tools"}, checks=[{"command": "build"}])
    assert (task["output"], task["outcome"]) == ("built\nbuilt", "verified"), task["error"]
    assert "command not found" in submit(broker, "build")["error"]


def test_a_runs_commands_share_one_container_which_goes_with_the_run(start, provider, containers):
    born = calls("shell", {"command": "readlink /proc/self/ns/pid; cut -d' ' -f22 /proc/1/stat"})
    provider.script = [born, calls("shell", {"command": "kill -9 -1; kill -9 1; kill -INT 1"}), born, says("Done.")]
    submit(start(sandbox=containers))
    first, _, last = provider.asked[-1].tool_results
    assert "pid:[" in first and first == last
    eventually(lambda: not running())


def test_a_command_finds_nothing_that_the_one_before_left_outside_the_workspace(start, provider, containers, tmp_path):
    (mount := tmp_path / "tools").mkdir()
    look = f"ls /dev /dev/mqueue /sys/fs/cgroup {tmp_path}; stat -c %a /tmp ~ /dev/null; ipcs; nice; ulimit -n"
    litter = [
        "touch /dev/left",
        "touch /dev/mqueue/left",
        f"touch {tmp_path}/left",
        "rm /dev/null; touch /dev/null",
        "ipcmk -M 1000",
        "chmod 500 /tmp",
        "renice -n 19 -p 1",
        "prlimit --pid 1 --nofile=99",
    ]
    commands = [look, *(command for each in litter for command in (each, f"{look} # after {each}"))]
    provider.script = [*(calls("shell", {"command": command}) for command in commands), says("Done.")]
    submit(start(sandbox=containers | {"mounts": [str(mount)]}), wait=120)
    first, *later = provider.asked[-1].tool_results[::2]
    assert "urandom" in first and dict(zip(litter, later, strict=True)) == dict.fromkeys(litter, first)


def test_the_kernel_holds_the_limits(start, containers):
    broker = start(executors=SHELL, sandbox=containers | {"max_memory_mb": 100, "max_processes": 10, "max_cpus": 1})
    limits = "cd /sys/fs/cgroup; cat memory.max pids.max memory/memory.limit_in_bytes pids/pids.max 2>/dev/null; nproc"
    assert submit(broker, limits)["output"].split() == [str(100 * 2**20), "80", "1"]


def test_no_container_outlives_a_killed_broker(start, containers):
    broker = start(executors=SHELL, sandbox=containers, own_process=True)
    task = submit(broker, "touch started; sleep 600", wait=0)
    eventually(lambda: file_of(broker, task, "started") is not None)
    assert running()
    broker.kill()
    eventually(lambda: not running())


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_killed_broker_leaves_none_of_the_files_that_were_mounted(start, containers, goes_on):
    broker = start(executors={"sh": SHELL["sh"] | {"idempotent": goes_on}}, sandbox=containers, own_process=True)
    task = submit(broker, "[ -e started ] || { touch started; sleep 600; }; echo again", wait=0)
    eventually(lambda: file_of(broker, task, "started") is not None)
    data = broker.log_path.parent / "data"
    scratch = data / "scratch" / task["id"]
    staging.remove_abandoned(data)
    broker.kill()
    assert list(scratch.glob("sandbox_*/program"))
    broker.start()
    assert ended(broker, task)["output"] == ("again" if goes_on else None)
    eventually(lambda: not list(scratch.glob("sandbox_*")))


def test_running_out_of_memory_leaves_no_file_where_the_broker_was_started(start, containers, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    broker = start(executors=SHELL, sandbox=containers | {"max_memory_mb": 64})
    assert "max_memory_mb" in submit(broker, "tail /dev/zero")["error"]
    eventually(lambda: not running())
    assert list(here.iterdir()) == []


def test_a_shell_that_cannot_start_tells_the_model_why(start, provider, containers):
    provider.script = [calls("shell", {"command": "true"}), says("Done.")]
    broker = start(sandbox=containers, environments={"bare": {"env": {"PATH": "/workspace/bin"}}})
    submit(broker, workspace={"environment": "bare"})
    assert "bash cannot be run in the sandbox" in provider.asked[-1].tool_results[0]


def test_what_cannot_start_says_why(start, containers, tmp_path):
    missing = start(executors=SHELL, sandbox=containers | {"image": "localhost/missing"})
    assert "localhost/missing" in submit(missing, "true")["error"]
    runtime = start(executors=SHELL, sandbox=containers | {"runtime": "no-such-runtime"})
    assert "no-such-runtime" in submit(runtime, "true")["error"]
    bare = start(executors=SHELL, sandbox=containers, own_process=True, env={"BROKER_AGENTS_DIR": str(tmp_path)})
    assert "broker install container" in submit(bare, "true")["error"]
    odd = submit(missing, "true", files={"a\nb": ""}, workspace={"read_only": ["a*"]})
    assert "plainer name" in odd["error"]


def test_doctor_names_the_back_end_and_tries_each_image(start, containers, toolchain):
    environments = {"tools": {"image": toolchain}, "gone": {"image": "localhost/missing"}}
    environments["bare"] = {"image": IMAGE, "env": {"PATH": "/workspace/bin"}}
    broker = start(sandbox={"image": IMAGE}, environments=environments)
    command = [sys.executable, "-m", "broker", "doctor", "--json", "--config", broker.config_path]
    rows = {row["check"]: row for row in json.loads(subprocess.run(command, capture_output=True).stdout)}
    assert "bash cannot be run" in rows["environment bare"]["detail"]
    assert rows["sandbox"]["detail"].startswith("container (Podman")
    assert [rows[check]["status"] for check in ("sandbox", "environment tools", "environment gone")] == [
        "ok",
        "ok",
        "failed",
    ]


def test_a_clone_reaches_only_the_hosts_that_policy_allows(start, containers, remote):  # noqa: F811
    url = f"{remote[0]}/private"
    credentials = [{"url": url, "for": ["*"], "token": "made-up-git-token"}]
    rule = "p, app, connect, host/127.0.0.1, allow\n"
    broker = start(rule, executors=SHELL, sandbox=containers, git_credentials=credentials)
    task = submit(broker, "cat app.txt; git status --short", workspace={"git": f"{url}/repo"})
    assert task["output"] == "two", task["error"]
    assert "403" in submit(broker, f"no_proxy= NO_PROXY= git ls-remote {url}/repo", by="other")["error"]


def test_with_no_settings_and_no_bubblewrap_it_uses_a_container(start, containers, tmp_path):
    podman("tag", IMAGE, DEFAULT_IMAGE)
    (tmp_path / "bwrap").symlink_to("/bin/false")
    broker = start(executors=SHELL, own_process=True, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert submit(broker, "ls /run/broker")["output"].split() == ["program", "python"]


def test_a_node_with_no_engine_leaves_a_task_with_an_image_to_another(start, backend, toolchain, tmp_path):
    need_sandbox()
    for program in ("podman", "docker"):
        (tmp_path / program).symlink_to("/bin/false")
    node = {"executors": SHELL, "environments": {"tools": {"image": toolchain}}, **backend("cluster")}
    start(**node)
    bare = start(own_process=True, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, **node)
    tasks = [submit(bare, "build", wait=0, workspace={"environment": "tools"}) for _ in range(6)]
    assert [ended(bare, task)["output"] for task in tasks] == ["built"] * 6
