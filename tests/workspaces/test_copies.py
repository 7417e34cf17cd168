import resource
import subprocess
import sys

import pytest

COPY = "import pathlib, sys; from broker.workspaces import copies; copies.{}(*map(pathlib.Path, sys.argv[1:]))"


@pytest.mark.parametrize("copy", ["copy_tree", "copy_large_tree"])
def test_a_copy_with_no_room_is_an_outage_and_not_the_tasks_fault(tmp_path, copy):
    (source := tmp_path / "source").mkdir()
    for name in "abcd":
        (source / name).write_text(name)
    ran = subprocess.run(
        [sys.executable, "-B", "-c", COPY.format(copy), source, tmp_path / "target"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
        capture_output=True,
        text=True,
    )
    assert "StoreUnavailable" in ran.stderr.splitlines()[-1]
