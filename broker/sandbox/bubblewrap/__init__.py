"""What a confined process can see, as arguments for bubblewrap."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from broker.config import Config
from broker.executor import HOME, WORKSPACE
from broker.sandbox import interface, linux
from broker.sandbox.interface import THREADS_PER_PROCESS, ProcessSpec, private_folders

HERE = Path(__file__).parent
PYTHON = Path(sys.executable).resolve()
ENVIRONMENT = {"PATH": f"/usr/local/bin:/usr/bin:/bin:{PYTHON.parent}", **interface.ENVIRONMENT}
HOW_TO_GET = "It needs Linux, `apt install bubblewrap` and unprivileged user namespaces."

_ISOLATION = (
    "--unshare-user --unshare-net --unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup-try --uid 1000 --gid 1000 "
    "--hostname sandbox --die-with-parent --new-session --cap-drop ALL --proc /proc --dev /dev"
)
# Both are kept in memory, with no limit on their size.
_SEALED = "--remount-ro /dev --remount-ro /"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
# Where Debian, Red Hat and Arch keep the certificates that a clone trusts.
_SYSTEM_TRUST = (
    "/etc/ssl/certs",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust/extracted",
    "/etc/ca-certificates/extracted",
)


def _system() -> list[str]:
    arguments = [shutil.which("bwrap") or "bwrap", *_ISOLATION.split()]
    for path in (*_SYSTEM, *_SYSTEM_TRUST):
        arguments += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
    for name in ("passwd", "group", "hosts"):
        arguments += ["--ro-bind", str(HERE / "etc" / name), f"/etc/{name}"]
    return arguments


@cache
def problem() -> str | None:
    """Why it cannot work on this machine."""
    if not shutil.which("bwrap"):
        return f"bubblewrap is missing. {HOW_TO_GET}"
    try:
        probe = subprocess.run([*_system(), "true"], env=ENVIRONMENT, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"bubblewrap does not start ({type(error).__name__}). {HOW_TO_GET}"
    return f"bubblewrap does not start ({probe.stderr.strip()}). {HOW_TO_GET}" if probe.returncode else None


def on_shared_cores(config: Config) -> list[str]:
    cores = linux.shared_cores(config.sandbox.max_cpus)
    return ["taskset", "-c", ",".join(map(str, cores))] if cores else []


def arguments(
    config: Config, workspace: Path, home: Path | None, mounts: Sequence[Path], overlays: Sequence[str]
) -> list[str]:
    scratch = ["--size", str(config.sandbox.max_file_mb * 2**20), "--tmpfs"]
    visible = [Path(sys.base_prefix).resolve(), *config.sandbox.mounts, *mounts]
    result = [*_system(), *scratch, "/tmp", *scratch, "/dev/shm"]
    result += ["--bind", str(home), HOME] if home else [*scratch, HOME]
    private = private_folders(config, [Path("/usr"), *visible])
    # In order, since a mount may lie under a private folder too.
    for path in sorted({*visible, *private}):
        result += [*scratch, str(path)] if path in private else ["--ro-bind", str(path), str(path)]
    result += ["--bind", str(workspace), WORKSPACE, *overlays, "--chdir", WORKSPACE]
    return [*result, "--ro-bind", str(HERE / "launcher.py"), "/run/launcher.py", *_SEALED.split()]


def read_only(spec: ProcessSpec) -> list[str]:
    binds = [*(("--bind", path) for path in spec.above_read_only), *(("--ro-bind", path) for path in spec.read_only)]
    return [part for how, path in binds for part in (how, str(spec.workspace / path), f"{WORKSPACE}/{path}")]


def masked(spec: ProcessSpec) -> list[str]:
    """Each path shows as empty, and stays so."""
    result = []
    for path in spec.masked:
        inside = f"{WORKSPACE}/{path}"
        is_file = not (spec.workspace / path).is_dir()
        result += (
            ["--ro-bind", str(HERE / "etc" / "empty"), inside]
            if is_file
            else ["--tmpfs", inside, "--remount-ro", inside]
        )
    return result


def launch(config: Config, channel_fd: int, ports: Sequence[int], argv: Sequence[str]) -> list[str]:
    limits = [str(config.sandbox.max_processes * THREADS_PER_PROCESS), str(config.sandbox.max_file_mb * 2**20)]
    return [str(PYTHON), "-I", "-S", "/run/launcher.py", str(channel_fd), *limits, " ".join(map(str, ports)), *argv]
