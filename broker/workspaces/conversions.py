"""What `git apply` expects of the files that git converts on checkout: those in LFS, with `ident`, or re-encoded.

It puts such a file in the form in which git stores it, patches that, and converts the result back.
"""

import hashlib
import os
from collections.abc import Callable, Collection

CONVERTING = ("filter", "ident", "working-tree-encoding", "text", "eol")
POINTER_START = b"version https://git-lfs.github.com/spec/v1\n"
MAX_POINTER_BYTES = 1024
# Git takes a file for binary if it has a NUL this early.
SNIFFED_BYTES = 8000


class Conversions:
    """`git` runs in a repository that has only the `.gitattributes` files, and no settings: it runs no filter."""

    def __init__(self, git: Callable[..., bytes], paths: Collection[str]) -> None:
        self._git = git
        asked = os.fsencode("".join(f"{path}\0" for path in paths))
        found = os.fsdecode(git("check-attr", "-z", "--stdin", *CONVERTING, input=asked)).split("\0")
        self._attributes: dict[str, dict[str, str]] = {}
        for path, name, value in zip(found[::3], found[1::3], found[2::3], strict=False):
            if value not in ("unspecified", "unset"):
                self._attributes.setdefault(path, {})[name] = value

    def before(self, path: str, content: bytes) -> bytes:
        if self._attributes.get(path, {}).get("filter") != "lfs":
            return self.after(path, content)
        # One that could not be fetched is a pointer already.
        if not content or (content.startswith(POINTER_START) and len(content) < MAX_POINTER_BYTES):
            return content
        return POINTER_START + f"oid sha256:{hashlib.sha256(content).hexdigest()}\nsize {len(content)}\n".encode()

    def after(self, path: str, content: bytes) -> bytes:
        """No LFS server has the new content, so a patch carries that in place of a pointer. git-lfs lets it through."""
        attributes = self._attributes.get(path, {})
        # In a patch of text, git allows for line endings by itself.
        has_odd_lines = b"\0" in content[:SNIFFED_BYTES] and ("eol" in attributes or attributes.get("text") == "set")
        if not ("ident" in attributes or "working-tree-encoding" in attributes or has_odd_lines):
            return content
        blob = self._git("hash-object", "-w", "--stdin", f"--path={path}", input=content)
        return self._git("cat-file", "blob", blob.decode().strip())
