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

HERE = Path(__file__).parent
PYTHON = Path(sys.executable).resolve()
ENVIRONMENT = {
    "PATH": f"/usr/local/bin:/usr/bin:/bin:{PYTHON.parent}",
    "HOME": HOME,
    "LANG": "C.UTF-8",
    "USER": "agent",
    "PYTHONDONTWRITEBYTECODE": "1",
}
# The kernel's limit on processes counts their threads.
THREADS_PER_PROCESS = 8
HOW_TO_GET = "It needs Linux with bubblewrap (`apt install bubblewrap`) and unprivileged user namespaces."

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
    """Why nothing can be confined on this machine."""
    if not shutil.which("bwrap"):
        return f"There is no sandbox. {HOW_TO_GET}"
    try:
        probe = subprocess.run([*_system(), "true"], env=ENVIRONMENT, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"The sandbox does not start ({type(error).__name__}). {HOW_TO_GET}"
    return f"The sandbox does not start ({probe.stderr.strip()}). {HOW_TO_GET}" if probe.returncode else None


def on_shared_cores(config: Config) -> list[str]:
    """All sandboxes share the same cores, so that the others are the broker's however many processes they start."""
    cores = sorted(os.sched_getaffinity(0))
    shared = cores[-(config.sandbox.max_cpus or max(len(cores) - 1, 2)) :]
    return [] if shared == cores else ["taskset", "-c", ",".join(map(str, shared))]


def arguments(
    config: Config, workspace: Path, home: Path | None, mounts: Sequence[Path], overlays: Sequence[str]
) -> list[str]:
    scratch = ["--size", str(config.sandbox.max_file_mb * 2**20), "--tmpfs"]
    visible = [Path(sys.base_prefix).resolve(), *config.sandbox.mounts, *mounts]
    result = [*_system(), *scratch, "/tmp", *scratch, "/dev/shm"]
    result += ["--bind", str(home), HOME] if home else [*scratch, HOME]
    # The broker's own folders may lie under one that is mounted, as in /usr/src/app, and a mount may lie under them.
    private = [
        folder
        for folder in (config.folder, config.real_folder, config.policies, config.data_dir)
        if folder not in visible and any(folder.is_relative_to(path) for path in (Path("/usr"), *visible))
    ]
    for path in sorted({*visible, *private}):
        result += [*scratch, str(path)] if path in private else ["--ro-bind", str(path), str(path)]
    result += ["--bind", str(workspace), WORKSPACE, *overlays, "--chdir", WORKSPACE]
    return [*result, "--ro-bind", str(HERE / "launcher.py"), "/run/launcher.py", *_SEALED.split()]


def read_only(workspace: Path, paths: Sequence[str]) -> list[str]:
    """The folders above each path become mounts too, or one could be renamed and made anew."""
    above = sorted({str(folder) for path in paths for folder in Path(path).parents} - {"."})
    binds = [*(("--bind", folder) for folder in above), *(("--ro-bind", path) for path in paths)]
    return [part for how, path in binds for part in (how, str(workspace / path), f"{WORKSPACE}/{path}")]


def masked(workspace: Path, paths: Sequence[str]) -> list[str]:
    """Each path shows as empty, and stays so."""
    result = []
    for path in paths:
        inside = f"{WORKSPACE}/{path}"
        is_file = not (workspace / path).is_dir()
        result += (
            ["--ro-bind", str(HERE / "etc" / "empty"), inside]
            if is_file
            else ["--tmpfs", inside, "--remount-ro", inside]
        )
    return result


def launch(config: Config, channel_fd: int, ports: Sequence[int], argv: Sequence[str]) -> list[str]:
    limits = [str(config.sandbox.max_processes * THREADS_PER_PROCESS), str(config.sandbox.max_file_mb * 2**20)]
    return [str(PYTHON), "-I", "-S", "/run/launcher.py", str(channel_fd), *limits, " ".join(map(str, ports)), *argv]
