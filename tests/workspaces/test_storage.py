import os

from broker.testing import calls, says
from tests.support import need_sandbox, submit


def test_what_a_shell_wrote_is_on_disk_before_the_task_ends(broker, provider, tmp_path, monkeypatch):
    need_sandbox()
    (programs := tmp_path / "programs").mkdir()
    (programs / "sync").write_text(f'#!/bin/sh\ncat "$2"/workspaces/*/made >> {tmp_path}/synced\n')
    (programs / "sync").chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    provider.script = [says("Nothing to keep.")]
    submit(broker)
    assert not (tmp_path / "synced").exists()
    provider.script = [calls("shell", {"command": "echo work > made"}), says("Done.")]
    assert submit(broker)["status"] == "succeeded"
    assert (tmp_path / "synced").read_text() == "work\n"
