"""What a sandbox back end implements. A package offers one as an entry point in the group `broker.sandboxes`."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from broker.config import Config
from broker.executor import HOME

ProtocolFactory = Callable[[], asyncio.Protocol]
"""Serves one connection that a confined process has made."""

ENVIRONMENT = {"HOME": HOME, "LANG": "C.UTF-8", "USER": "agent", "PYTHONDONTWRITEBYTECODE": "1"}
"""What every process starts with, beside a `PATH`."""
# The kernel's limit on processes counts their threads.
THREADS_PER_PROCESS = 8


@dataclass(frozen=True, slots=True)
class ProcessSpec:
    """A process to confine, and all that it may see and reach."""

    argv: Sequence[str]
    workspace: Path
    scratch: Path
    """Where the back end may keep files of its own. The folder is removed with the task's, and may not exist yet."""
    home: Path | None = None
    """Without one, it gets an empty one."""
    image: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: Sequence[Path] = ()
    """It may read these, each at its own path."""
    listeners: Mapping[int, ProtocolFactory] = field(default_factory=dict)
    """The loopback ports that it can reach. It has no other network."""
    read_only: Sequence[str] = ()
    masked: Sequence[str] = ()
    """Paths in the workspace that show as empty."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Read-only texts, by their path in the sandbox."""

    @property
    def files_in_home(self) -> list[str]:
        """Those of `files` that lie in HOME, relative to it."""
        return [path.removeprefix(f"{HOME}/") for path in self.files if path.startswith(HOME)]

    @property
    def above_read_only(self) -> list[str]:
        """These folders have to be mounts too, or one could be renamed and made anew."""
        return sorted({str(folder) for path in self.read_only for folder in Path(path).parents} - {"."})


class Usage(NamedTuple):
    """What a process and all that it has started take of the machine."""

    processes: int = 0
    memory_bytes: int = 0
    is_out_of_memory: bool = False
    """The kernel has ended one of them at the limit."""


class Started(Protocol):
    """A process that a back end has started. When it exits, so does all that it started, and its outputs end."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    """Its `limit` is `sandbox.max_output_mb`."""
    stderr: asyncio.StreamReader

    def kill(self) -> None:
        """It may have exited already."""

    async def wait(self) -> int:
        """The exit code. Raises `ProcessError` if the sandbox itself has failed."""

    def usage(self) -> Usage:
        """The broker asks four times a second, and once after the exit."""


class Sandbox(Protocol):
    """One way to confine processes. An instance serves one run of one task, or a single process."""

    runs_images: ClassVar[bool] = False

    @classmethod
    def problem(cls, config: Config) -> str | None:
        """Why it cannot work on this machine, and the fix. It is asked often, so cache the answer."""

    @classmethod
    def describe(cls, config: Config) -> str:
        """For `broker doctor`."""

    @classmethod
    def install(cls) -> str:
        """Fetches what it needs, for `broker install`, and says what it did. Raises `ProcessError`."""
        return "needs nothing installed"

    @classmethod
    def lacks(cls, program: str, env: Mapping[str, str]) -> bool:
        """Whether it is certain, with nothing started, that a process with these variables cannot run the program."""
        return False

    def start(self, config: Config, spec: ProcessSpec) -> AbstractAsyncContextManager[Started]:
        """Raises `ProcessError`. Once the block is left, or the broker is killed, none of its processes is alive.

        Several may run at once. The broker has checked that no path in the spec is a link.
        If the program is missing, the process fails and writes "PROGRAM cannot be run" and the cause to `stderr`.
        """

    async def close(self) -> None:
        """Lets go of whatever it has kept to start the next process sooner."""
        return


def private_folders(config: Config, mounts: Sequence[Path]) -> list[Path]:
    """The broker's own folders that lie under a mount, as in /usr/src/app. They must show as empty."""
    own = {config.folder, config.real_folder, config.policies, config.data_dir}
    return [folder for folder in own if folder not in mounts and any(map(folder.is_relative_to, mounts))]
