"""What a confined process may take of the machine, and what it can lock."""

import os
import shutil
import subprocess
import sys

import pytest

from broker.testing import calls, says
from tests.support import ended, eventually, file_of, need_sandbox, submit
from tests.support.agents import shell_agent

SHELL = {"sh": shell_agent('eval "$(cat)"')}


@pytest.fixture(autouse=True)
def sandbox():
    need_sandbox()


def test_a_task_that_writes_too_much_is_ended(start, provider):
    # Other tests free space on the same disk, so it has to go on writing until it is seen.
    writes = "for n in $(seq 100); do head -c 4000000 /dev/zero > $n; sleep 0.1; done"
    provider.script = [calls("shell", {"command": writes}), says("Done.")]
    broker = start(executors={"loop": {"adapter": "loop", "model": "fast"}} | SHELL, sandbox={"max_disk_mb": 5})
    for executor, text in (("loop", "Do it."), ("sh", writes), ("sh", f"cd; {writes}")):
        task = submit(broker, text, executor=executor)
        assert "sandbox.max_disk_mb" in task["error"] and "100" not in task["changed_files"]
    assert len(provider.asked) == 1
    checked = submit(broker, "true", executor="sh", checks=[{"command": writes}])
    assert "sandbox.max_disk_mb" in checked["error"] and checked["outcome"] is None


@pytest.mark.parametrize("scarce", ["f_bavail", "f_favail"])
def test_no_process_runs_on_a_disk_that_is_nearly_full(start, monkeypatch, scarce):
    roomy = dict.fromkeys(("f_blocks", "f_bfree", "f_bavail", "f_files", "f_favail"), 10**7) | {"f_frsize": 4096}
    disk = type("Disk", (), roomy)
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    broker = start(executors=SHELL)
    running = submit(broker, "touch started; sleep 60", wait=0)
    eventually(lambda: file_of(broker, running, "started") is not None)
    setattr(disk, scarce, 1000)
    assert "min_free_disk_mb" in ended(broker, running)["error"]
    refused = submit(broker, "touch started")
    assert "min_free_disk_mb" in refused["error"] and file_of(broker, refused, "started") is None


def test_space_cannot_be_taken_without_writing_it(start, tmp_path):
    broker = start(executors=SHELL, sandbox={"max_file_mb": 2**22})
    assert "not supported" in submit(broker, "fallocate -l 1M taken")["error"]
    assert "Read-only" in submit(broker, "echo > /dev/null; echo > /dev/shm/fine; echo > /dev/memory")["error"]
    sparse = submit(broker, f"truncate -s {shutil.disk_usage(tmp_path).total} hole")
    assert "no room for a copy" in submit(broker, "true", follows=sparse["id"])["error"]


def test_processes_stay_on_their_cores_and_yield_to_the_broker(start):
    probe = "import os; os.sched_setaffinity(0, range(64)); print(len(os.sched_getaffinity(0)), os.nice(0))"
    task = submit(start(executors=SHELL, sandbox={"max_cpus": 1}), f"python3 -c '{probe}'")
    assert task["output"] == f"1 {min(os.nice(0) + 5, 19)}"


LOCKED = """
import subprocess, sys
from pathlib import Path
from broker.workspaces import baseline
from broker.workspaces.workspace import Workspace

workspace = Workspace(Path(sys.argv[1]), "task", {"files": {"kept": "1"}})
baseline.reset(workspace)
locks = "mkdir shut listed; touch shut/a listed/b c; chmod 0 shut/a shut c kept; chmod 400 listed; chmod 0 ."
subprocess.run(locks, shell=True, cwd=workspace.root, check=True)
print(*baseline.copy(workspace).files())
workspace.remove()
"""


def test_a_broker_that_is_not_root_reads_what_an_agent_has_locked(tmp_path):
    without_powers = ["bwrap", "--unshare-user", "--uid", "1000", "--cap-drop", "ALL", "--dev-bind", "/", "/"]
    ran = subprocess.run([*without_powers, sys.executable, "-c", LOCKED, tmp_path], capture_output=True, text=True)
    assert ran.stdout.split() == ["c", "kept", "listed/b", "shut/a"], ran.stderr
