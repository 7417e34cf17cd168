"""A Python for Linux that runs from any folder, for the supervisor in images that have none of their own."""

from pathlib import Path

from broker.util import linux_programs

VERSION = "3.12"


def folder() -> Path:
    return linux_programs.folder() / f"python-{VERSION}"


def is_installed() -> bool:
    return (folder() / "bin" / "python3").exists()


def install() -> str:
    if is_installed():
        return f"Python {VERSION} is already installed"
    linux_programs.fetch(folder(), f"python={VERSION}")
    return f"installed Python {VERSION}, for images that have none"
