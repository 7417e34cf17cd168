"""Where CLI agents are installed. The broker runs only what it has installed itself, never what is on the PATH."""

import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from broker.executor import ProcessError


def agents_folder() -> Path:
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.getenv("BROKER_AGENTS_DIR") or cache / "harness-broker" / "agents").resolve()


@dataclass(frozen=True)
class Package:
    adapter: str
    npm_name: str
    version: str
    program: str
    """A glob under node_modules, since a native program comes in a package for each platform."""

    @property
    def folder(self) -> Path:
        return agents_folder() / f"{self.adapter}-{self.version}"

    def find(self) -> Path | None:
        return min((self.folder / "node_modules").glob(self.program), default=None)

    def problem(self) -> str | None:
        if self.find():
            return None
        return f"{self.npm_name} {self.version} is not installed. Run `broker install {self.adapter}`, which needs npm."

    def install(self) -> str:
        if self.find():
            return f"{self.version} is already installed"
        if not shutil.which("npm"):
            raise ProcessError("npm is needed to install CLI agents. It comes with Node.js.")
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        # A download that is cut off must not pass for an installation.
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            staged = Path(scratch, "package")
            options = ["--prefix", str(staged), "--ignore-scripts", "--no-audit", "--no-fund"]
            npm = subprocess.run(
                ["npm", "install", *options, f"{self.npm_name}@{self.version}"], capture_output=True, text=True
            )
            if npm.returncode:
                raise ProcessError(f"npm could not install {self.npm_name}: {npm.stderr.strip()[-1000:]}")
            shutil.rmtree(self.folder, ignore_errors=True)
            staged.rename(self.folder)
        return f"installed {self.version}"
