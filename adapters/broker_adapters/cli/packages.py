"""Where CLI agents are installed. The broker runs only what it has installed itself, never what is on the PATH."""

import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from broker.executor import ProcessError, linux_programs
from broker_adapters.cli import node


def agents_folder() -> Path:
    return linux_programs.folder()


@dataclass(frozen=True)
class Package:
    adapter: str
    npm_name: str
    version: str
    program: str
    """A glob under node_modules, since a native program comes in a package for each platform."""
    least_node: tuple[int, int] | None = None
    """For a program that Node.js runs."""

    @property
    def folder(self) -> Path:
        return agents_folder() / f"{self.adapter}-{self.version}"

    @property
    def compile_cache(self) -> Path:
        return self.folder / "compile-cache"

    def find(self) -> Path | None:
        return min((self.folder / "node_modules").glob(self.program), default=None)

    @cached_property
    def command(self) -> list[str]:
        return [str(part) for part in (self._node, self.find()) if part]

    @cached_property
    def mounts(self) -> list[Path]:
        return [self.folder, *(node.mounts(self._node) if self._node else ())]

    @cached_property
    def _node(self) -> Path | None:
        return node.find(agents_folder(), self.least_node) if self.least_node else None

    def problem(self) -> str | None:
        if fault := self._fault():
            return f"{self.npm_name} {self.version} {fault}. Run `broker install {self.adapter}`, which needs npm."
        return node.advice(self.least_node) if self.least_node and not self._node else None

    def _fault(self) -> str | None:
        """The gate is known to hold only at the pinned version."""
        try:
            found = json.loads((self.folder / "node_modules" / self.npm_name / "package.json").read_bytes())["version"]
        except (OSError, ValueError, KeyError):
            return "is not installed"
        if found != self.version:
            return f"is needed, but {found} is in its place"
        return None if self.find() else "is installed without its program"

    def install(self) -> str:
        if self.least_node:
            node.ensure(agents_folder(), self.least_node)
        if missing := self._fault():
            self._fetch()
        if self.least_node and not self.compile_cache.exists():
            node.warm([str(node.find(agents_folder(), self.least_node)), str(self.find())], self.compile_cache)
        return f"installed {self.version}" if missing else f"{self.version} is already installed"

    def _fetch(self) -> None:
        if not shutil.which("npm"):
            raise ProcessError("npm is needed to install CLI agents. It comes with Node.js.")
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        # A download that is cut off must not pass for an installation.
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            staged = Path(scratch, "package")
            options = ["--prefix", str(staged), "--ignore-scripts", "--no-audit", "--no-fund"]
            options += ["--os=linux", "--libc=glibc", f"--cpu={'arm64' if linux_programs.is_arm() else 'x64'}"]
            npm = subprocess.run(
                ["npm", "install", *options, f"{self.npm_name}@{self.version}"], capture_output=True, text=True
            )
            if npm.returncode:
                raise ProcessError(f"npm could not install {self.npm_name}: {npm.stderr.strip()[-1000:]}")
            shutil.rmtree(self.folder, ignore_errors=True)
            staged.rename(self.folder)
