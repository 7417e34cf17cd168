"""The Node.js that runs agents written for it: the broker's own if it has installed one, or else the machine's."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from broker.executor import ProcessError

INSTALLED = "22"
WITH_COMPILE_CACHE = (22, 1)
SANDBOX_UID = 1000


def find(agents: Path, least: tuple[int, int]) -> Path | None:
    for candidate in (_own(agents) / "bin" / "node", shutil.which("node")):
        if candidate and Path(candidate).exists() and _version(Path(candidate)) >= least:
            return Path(candidate).resolve()
    return None


def mounts(node: Path) -> list[Path]:
    """The program and its libraries, but not the rest of a prefix such as ~/.local."""
    return [path for path in (node, node.parent.parent / "lib") if path.exists() and not path.is_relative_to("/usr")]


def warm(command: list[str], cache: Path) -> None:
    """Compiles a program once. Tasks share the cache read-only, so that none can leave code there for another."""
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "NODE_COMPILE_CACHE": str(cache), "PI_OFFLINE": "1", "GEMINI_CLI_NO_RELAUNCH": "true"}
        subprocess.run([*command, "--version"], cwd=home, env=env, capture_output=True)
    # Node.js names the cache for the user, who is another in the sandbox.
    for made in list(cache.glob(f"*-{os.getuid()}")):
        with suppress(FileExistsError):
            made.with_name(f"{made.name.rpartition('-')[0]}-{SANDBOX_UID}").symlink_to(made.name)


def advice(least: tuple[int, int]) -> str:
    return f"It needs Node.js {least[0]}.{least[1]} or later on the PATH, or micromamba for `broker install` to get it."


def ensure(agents: Path, least: tuple[int, int]) -> None:
    """One with a compile cache starts an agent sooner, so it is fetched where it can be."""
    can_fetch = shutil.which("micromamba")
    if find(agents, max(least, WITH_COMPILE_CACHE) if can_fetch else least):
        return
    if not can_fetch:
        raise ProcessError(advice(least))
    command = ["micromamba", "create", "-y", "-q", "-p", str(_own(agents)), "-c", "conda-forge", f"nodejs={INSTALLED}"]
    created = subprocess.run(command, capture_output=True, text=True)
    if created.returncode and not find(agents, least):
        raise ProcessError(f"micromamba could not install Node.js: {created.stderr.strip()[-1000:]}")


def _own(agents: Path) -> Path:
    return agents / f"node-{INSTALLED}"


def _version(node: Path) -> tuple[int, ...]:
    printed = subprocess.run([node, "--version"], capture_output=True, text=True, env={}).stdout
    return tuple(map(int, re.findall(r"\d+", printed)))
