"""History, for a folder that is uploaded."""

import base64
import io
import tarfile

from broker.cli import repos
from tests.support import submit
from tests.workspaces.test_workspaces import SHELL, git, remote, sandbox  # noqa: F401


def test_a_folder_brings_the_history_of_its_branch_unless_paths_are_hidden(start, remote):  # noqa: F811
    broker, folder = start(executors=SHELL), remote[1]
    git(folder, "switch", "-c", "private")
    git(folder, "commit", "--allow-empty", "-m", "private")
    git(folder, "switch", "main")
    (folder / "app.txt").write_text("not committed\n")
    look = "git log --all --format=%s; git describe --tags; git status --porcelain; git commit -qam mine"
    assert submit(broker, look, workspace=repos.source(str(folder), []))["output"] == "two\none\ntwo\n M app.txt"
    for packed_without in (["secret.txt"], []):
        source = repos.source(str(folder), packed_without) | {"hidden": ["secret.txt"]}
        assert submit(broker, "ls -A", workspace=source)["output"] == "app.txt"


def test_an_uploaded_gits_settings_and_hooks_never_run(start, remote):  # noqa: F811
    folder, packed = remote[1], io.BytesIO()
    git(folder, "config", "core.fsmonitor", "touch ran; false")
    (folder / ".git/hooks").mkdir(exist_ok=True)
    (folder / ".git/hooks/pre-commit").write_text("#!/bin/sh\ntouch ran\n")
    (folder / ".git/hooks/pre-commit").chmod(0o755)
    (folder / ".git/commondir").write_text("../elsewhere")
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(folder, ".")
    source = {"archive": base64.b64encode(packed.getvalue()).decode()}
    work = "git status --porcelain; git commit -q --allow-empty -m three; git log --format=%s; ls"
    assert submit(start(executors=SHELL), work, workspace=source)["output"] == "three\ntwo\none\napp.txt\nsecret.txt"
