"""The Node.js that runs agents written for it: the broker's own if it has installed one, or else the machine's."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from broker.executor import ProcessError, linux_programs

INSTALLED = "22"
# Under bubblewrap, and in a rootless container.
SANDBOX_UIDS = (1000, 0)


def find(agents: Path, least: tuple[int, int]) -> Path | None:
    own = _own(agents) / "bin" / "node"
    # Agents run on Linux, where this machine's Node.js would not. Nor can the broker's own be run here.
    if sys.platform != "linux":
        return own if own.exists() else None
    for candidate in (own, shutil.which("node")):
        if candidate and Path(candidate).exists() and _version(Path(candidate)) >= least:
            return Path(candidate).resolve()
    return None


def mounts(node: Path) -> list[Path]:
    """The program and its libraries, but not the rest of a prefix such as ~/.local."""
    libraries = node.parent.parent / "lib"
    return [node, libraries] if libraries.exists() and not libraries.is_relative_to("/usr") else [node]


def warm(command: list[str], cache: Path) -> None:
    """Compiles a program once. Tasks share the cache read-only, so that none can leave code there for another."""
    if sys.platform != "linux":
        return
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "NODE_COMPILE_CACHE": str(cache), "PI_OFFLINE": "1", "GEMINI_CLI_NO_RELAUNCH": "true"}
        subprocess.run([*command, "--version"], cwd=home, env=env, capture_output=True)
    # Node.js names the cache for the user, who is another in the sandbox.
    for made in list(cache.glob(f"*-{os.getuid()}")):
        for uid in SANDBOX_UIDS:
            with suppress(FileExistsError):
                made.with_name(f"{made.name.rpartition('-')[0]}-{uid}").symlink_to(made.name)


def advice(least: tuple[int, int]) -> str:
    if sys.platform != "linux":
        return "It needs Node.js for Linux. Put micromamba on the PATH, and run `broker install`."
    return f"It needs Node.js {least[0]}.{least[1]} or later on the PATH, or micromamba for `broker install` to get it."


def ensure(agents: Path, least: tuple[int, int]) -> None:
    """The broker's own runs in any image and has a compile cache, so it is fetched where it can be."""
    if shutil.which("micromamba") and not (_own(agents) / "bin" / "node").exists():
        try:
            linux_programs.fetch(_own(agents), f"nodejs={INSTALLED}")
        except Exception:
            if not find(agents, least):
                raise
    if not find(agents, least):
        raise ProcessError(advice(least))


def _own(agents: Path) -> Path:
    return agents / f"node-{INSTALLED}"


def _version(node: Path) -> tuple[int, ...]:
    printed = subprocess.run([node, "--version"], capture_output=True, text=True, env={}).stdout
    return tuple(map(int, re.findall(r"\d+", printed)))
