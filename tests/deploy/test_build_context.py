"""What `.dockerignore` lets into an image, as Podman reads it."""

import shutil
import subprocess

from tests.support import ROOT, need, podman


def test_an_image_gets_the_starter_and_no_file_that_was_put_beside_it(tmp_path):
    need(podman.problem())
    listed = subprocess.run(["git", "ls-files", "config", "policies"], cwd=ROOT, capture_output=True, text=True)
    starter = listed.stdout.split()
    for name in (*starter, "config/openai.key", "config/playbooks/ours.md", "policies/people.csv", ".env"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    shutil.copy(ROOT / ".dockerignore", tmp_path)
    (tmp_path / "Dockerfile").write_text(f"FROM {podman.IMAGE}\nCOPY . /context\n")
    with podman.own_store():
        podman.podman("build", "--tag", "localhost/context", tmp_path)
        find = ("find", "/context", "-type", "f", "-printf", "%P\n")
        copied = podman.podman("run", "--rm", "--network", "none", "localhost/context", *find)
    assert starter and sorted(copied.split()) == sorted(starter)
