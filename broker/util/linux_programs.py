"""Where `broker install` keeps the programs that run in sandboxes. They are Linux builds, on a Mac too."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from broker.errors import SetupError

# The oldest that conda-forge's builds of Python and Node.js run on.
GLIBC = "2.28"


def folder() -> Path:
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.getenv("BROKER_AGENTS_DIR") or cache / "harness-broker" / "agents").resolve()


def is_arm() -> bool:
    return platform.machine() in ("arm64", "aarch64")


def fetch(prefix: Path, package: str) -> None:
    """From conda-forge, whose builds bring all their libraries but glibc. Raises `SetupError`."""
    if not shutil.which("micromamba"):
        raise SetupError(f"micromamba is needed to install {package} for Linux. Put it on the PATH.")
    command = ["micromamba", "create", "-y", "-q", "-p", str(prefix), "-c", "conda-forge", package]
    command += ["--platform", "linux-aarch64" if is_arm() else "linux-64"]
    created = subprocess.run(command, env={**os.environ, "CONDA_OVERRIDE_GLIBC": GLIBC}, capture_output=True, text=True)
    if created.returncode:
        shutil.rmtree(prefix, ignore_errors=True)
        raise SetupError(f"micromamba could not install {package}: {created.stderr.strip()[-1000:]}")
