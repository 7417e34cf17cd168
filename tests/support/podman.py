"""A Podman with a store of its own, and a Debian image in it that `make base-image` has built."""

import os
import resource
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

CACHE = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness-broker"
BASE = CACHE / "debian.tar"
IMAGE = "localhost/debian"
SANDBOX = {"backend": "container", "engine": "podman", "image": IMAGE}
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# crun refuses machines that mount both versions of cgroups, and Podman's own ulimits may be above the machine's.
SETTINGS = """
[containers]
default_ulimits = ["nofile={files}:{files}", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{folder}/tmp"
"""
STORAGE = """
[storage]
driver = "overlay"
graphroot = "{folder}/store"
runroot = "{folder}/run"
rootless_storage_path = "{folder}/store"
"""
# No image is ever asked of a registry.
REGISTRIES = """
[[registry]]
location = "localhost"
blocked = true
"""


def problem():
    if not (shutil.which("podman") and shutil.which("runc")):
        return "This needs `apt install podman runc`."
    return None if BASE.exists() else "This needs `make base-image`, as root, with debootstrap."


def podman(*arguments, **options):
    ran = subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
    return ran.stdout.strip()


def settings_in(folder):
    """Writes them, and returns the variables that lead Podman to them."""
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)
    texts = {"CONTAINERS_CONF": SETTINGS, "CONTAINERS_STORAGE_CONF": STORAGE, "CONTAINERS_REGISTRIES_CONF": REGISTRIES}
    for name, text in texts.items():
        Path(folder, name).write_text(text.format(folder=folder, files=files))
    return {name: str(Path(folder, name)) for name in texts}


@contextmanager
def own_store():
    """While it lasts, `podman` uses it in this process and those that it starts."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        # A container with users of its own has to reach its files.
        os.chmod(folder, 0o711)
        for name, value in settings_in(folder).items():
            patch.setenv(name, value)
        try:
            podman("import", "--change", f"ENV PATH={PATH}", BASE, IMAGE)
            yield
        finally:
            podman("rm", "--all", "--force", "--time", 0)
            podman("rmi", "--all", "--force")
