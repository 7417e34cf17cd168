"""Finds Podman or Docker, and asks what it can do."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache

import orjson

ENGINES = ("podman", "docker")
INFO_TIMEOUT_S = 20
# What a client needs to find its engine and its registries. The broker's keys are not among them.
_PASSED_ON = re.compile(
    r"PATH|HOME|USER|TMPDIR|SSH_AUTH_SOCK|DBUS_SESSION_BUS_ADDRESS|REGISTRY_AUTH_FILE"
    r"|(XDG|DOCKER|CONTAINERS?|SSL_CERT)_\w+|(?i:(https?|no)_proxy)"
)


@dataclass(frozen=True, slots=True)
class Engine:
    """A container engine that answers."""

    program: str
    is_podman: bool
    version: str
    is_rootless: bool
    limits_memory: bool
    limits_processes: bool

    @property
    def user(self) -> tuple[int, int]:
        """The ids in a container whose files are the broker's outside it."""
        return (0, 0) if self.is_rootless else (os.getuid(), os.getgid())

    def __str__(self) -> str:
        return f"{'rootless ' if self.is_rootless else ''}{'Podman' if self.is_podman else 'Docker'} {self.version}"


def client_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}


@cache
def find(name: str | None) -> Engine | str:
    """The named engine or the first that answers, or else why there is none."""
    names, problems = [name] if name else ENGINES, []
    for program in filter(None, map(shutil.which, names)):
        try:
            return _ask(os.path.abspath(program))
        except subprocess.CalledProcessError as error:
            reason = error.stderr.decode(errors="replace").strip()[-300:]
        except (OSError, subprocess.TimeoutExpired, ValueError, LookupError) as error:
            reason = type(error).__name__
        problems.append(f"{os.path.basename(program)} does not answer ({reason}). Start it, and then the broker.")
    return " ".join(problems) or f"Containers need {' or '.join(names)} on the PATH."


def _ask(program: str) -> Engine:
    command = [program, "info", "--format", "{{json .}}"]
    asked = subprocess.run(command, env=client_environment(), capture_output=True, timeout=INFO_TIMEOUT_S, check=True)
    info = orjson.loads(asked.stdout)
    # By the answer and not by the name, since `docker` may be Podman under another.
    if host := info.get("host"):
        is_rootless = host["security"]["rootless"]
        # Cgroups v1 are root's alone.
        controllers = () if is_rootless and host["cgroupVersion"] == "v1" else host["cgroupControllers"] or ()
        version = info["version"]["Version"]
        return Engine(program, True, version, is_rootless, "memory" in controllers, "pids" in controllers)
    if errors := info.get("ServerErrors"):
        raise subprocess.CalledProcessError(1, command, stderr=" ".join(errors).encode())
    is_rootless = "name=rootless" in (info["SecurityOptions"] or ())
    return Engine(program, False, info["ServerVersion"], is_rootless, info["MemoryLimit"], info["PidsLimit"])
