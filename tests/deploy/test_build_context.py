"""What gets from a clone into an image, a wheel and an sdist."""

import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support import ROOT, STARTER, need, podman

KEY = "sk-written-into-this-clone"
OWN_FILES = ("config/broker.yaml", "config/openai.key", "config/playbooks/ours.md", "policies/policy.csv", ".env")


@pytest.fixture
def clone(tmp_path):
    """Its owner has run a broker in it."""
    folder = tmp_path / "clone"
    for name in ("broker", "adapters", "config", "policies"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore", ".dockerignore"):
        shutil.copy(ROOT / name, folder)
    for name in OWN_FILES:
        (folder / name).write_text(KEY)
    return folder


def test_an_image_gets_the_starter_and_none_of_a_clones_own_files(clone):
    need(podman.problem())
    (clone / "Dockerfile").write_text(f"FROM {podman.IMAGE}\nCOPY . /context\n")
    look = f"grep -Rl {KEY} /context; cat /context/broker/starter/config/broker.yaml"
    with podman.own_store():
        podman.podman("build", "--tag", "localhost/context", clone)
        found = podman.podman("run", "--rm", "--network", "none", "localhost/context", "sh", "-c", look)
    assert found == (STARTER / "config/broker.yaml").read_text().strip()


def test_a_wheel_and_an_sdist_get_the_starter_and_none_of_a_clones_own_files(clone, tmp_path):
    subprocess.run([sys.executable, "-m", "uv", "build", "--wheel", "--sdist", "-o", tmp_path, clone], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel, tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        in_wheel = {name: wheel.read(name) for name in wheel.namelist()}
        in_sdist = {each.name.partition("/")[2]: sdist.extractfile(each).read() for each in sdist}
    for files in (in_wheel, in_sdist):
        assert [name for name, content in files.items() if KEY.encode() in content] == []
        assert files["broker/starter/config/broker.yaml"] == (STARTER / "config/broker.yaml").read_bytes()


def test_a_fresh_clones_config_and_policy_are_the_starters():
    def committed(folder):
        command = ["git", "ls-files", "--stage", "config", "policies"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout

    need(not (ROOT / ".git").exists() and "This is not a git checkout.")
    assert committed(ROOT) == committed(STARTER) != ""
