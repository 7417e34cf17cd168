"""Fits a patch to a repository where git converts files, as it does for LFS.

The broker's patch is of files as they are on disk. But `git apply` puts a file in the form in which git stores it,
patches that, and converts the result back. So the part of the patch for such a file has to be of its stored form.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

CONVERTING = ("filter", "ident", "working-tree-encoding")
# In a patch of text, git allows for line endings by itself.
CONVERTING_BINARY = ("text", "eol")
_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_OF_LINK = re.compile(rb".*\n(.* )120000\n")


def fit(patch: Path, folder: Path) -> None:
    """Raises `CalledProcessError`, and leaves the patch as it is, if git fails or the files have changed since."""
    sections = _SECTION.split(patch.read_bytes())[1:]
    with TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        hashing = _git(folder, "rev-parse", "--show-object-format").decode().strip()
        _own_git(scratch, "init", "--template=", f"--object-format={hashing}")
        counts = _own_git(scratch, "apply", "--numstat", "-z", input=b"".join(sections)).split(b"\0")[:-1]
        names = [os.fsdecode(line.split(b"\t", 2)[2]) for line in counts]
        binary = [name for name, line in zip(names, counts, strict=True) if line.startswith(b"-")]
        converted = _with_any(folder, CONVERTING, names) | _with_any(folder, CONVERTING_BINARY, binary)
        fitted = [
            _in_stored_form(section, name, folder, scratch)
            if name in converted and not _OF_LINK.match(section)
            else section
            for section, name in zip(sections, names, strict=True)
        ]
    if fitted != sections:
        patch.write_bytes(b"".join(fitted))


def _with_any(folder: Path, attributes: Collection[str], names: Collection[str]) -> set[str]:
    asked = os.fsencode("".join(f"{name}\0" for name in names))
    found = os.fsdecode(_git(folder, "check-attr", "-z", "--stdin", *attributes, input=asked)).split("\0")
    return {
        name for name, value in zip(found[:-1:3], found[2::3], strict=True) if value not in ("unspecified", "unset")
    }


def _in_stored_form(section: bytes, name: str, folder: Path, scratch: Path) -> bytes:
    file, index = scratch / "files" / name, scratch / ".git/index"
    shutil.rmtree(scratch / "files", ignore_errors=True)
    file.parent.mkdir(parents=True)

    def stored() -> str:
        """A tree that holds the file, if there is one, as the user's repository would store it."""
        index.unlink(missing_ok=True)
        if file.exists():
            objects = {"GIT_OBJECT_DIRECTORY": str(scratch / ".git/objects")}
            blob = _git(folder, "hash-object", "-w", "--stdin", f"--path={name}", input=file.read_bytes(), env=objects)
            mode = "100755" if file.stat().st_mode & 0o100 else "100644"
            _own_git(scratch, "update-index", "--add", "--cacheinfo", mode, blob.decode().strip(), name)
        return _own_git(scratch, "write-tree").decode().strip()

    if not section.partition(b"\n")[2].startswith(b"new file"):
        shutil.copy(folder / name, file)
    before = stored()
    _own_git(scratch, "apply", "--whitespace=nowarn", "--directory=files", input=section)
    return _own_git(scratch, "diff-tree", "-r", "-p", "--binary", before, stored())


def _own_git(scratch: Path, *arguments: str, input: bytes = b"") -> bytes:
    """Without the user's settings, so that it converts nothing."""
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    return subprocess.run(
        ["git", *arguments], cwd=scratch, env=env, input=input, capture_output=True, check=True
    ).stdout


def _git(folder: Path, *arguments: str, input: bytes = b"", env: dict[str, str] | None = None) -> bytes:
    env = {**os.environ, **(env or {})}
    return subprocess.run(["git", *arguments], cwd=folder, env=env, input=input, capture_output=True, check=True).stdout
