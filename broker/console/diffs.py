"""A unified diff as a page shows it: file by file, with line numbers."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_LINES = 5000
_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_NOTES = {"new file": "added", "deleted file": "deleted", "GIT binary": "binary", "new mode": "mode changed"}


class Line(NamedTuple):
    kind: str
    text: str
    old: int | None = None
    new: int | None = None


@dataclass
class File:
    """One file's part of a diff. A diff that git did not write has one part, with no path."""

    path: str = ""
    notes: list[str] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)

    def count(self, kind: str) -> int:
        return sum(line.kind == kind for line in self.lines)


def by_file(diff: str) -> list[File]:
    """Inside a hunk, a line that starts with `+++` is an addition like any other."""
    files, texts, in_hunk, old, new = [File()], diff.removesuffix("\n").split("\n"), False, 0, 0
    for text in texts[:MAX_LINES]:
        file = files[-1]
        if text.startswith("diff --git "):
            files.append(File(_path(text)))
            in_hunk = False
        elif hunk := _HUNK.match(text):
            in_hunk, old, new = True, int(hunk[1]), int(hunk[2])
            file.lines.append(Line("hunk", text))
        elif in_hunk:
            is_old, is_new = text[:1] in (" ", "-"), text[:1] in (" ", "+")
            kind = {"+": "added", "-": "removed"}.get(text[:1], "")
            file.lines.append(Line(kind, text, old if is_old else None, new if is_new else None))
            old, new = old + is_old, new + is_new
        elif file.path:
            file.notes += [note for start, note in _NOTES.items() if text.startswith(start)]
        else:
            file.lines.append(Line("header", text))
    if left_out := len(texts[MAX_LINES:]):
        files[-1].lines.append(Line("hunk", f"… and {left_out:,} more lines"))
    return [file for file in files if file.path or file.lines]


def _path(header: str) -> str:
    """Patches have no renames, so both halves name the same file. Git quotes unusual bytes as C does."""
    names = header.removeprefix("diff --git ")
    name = names[len(names) // 2 + 1 :]
    if name.startswith('"'):
        as_bytes = name[1:-1].encode().decode("unicode_escape", "replace").encode("latin-1", "replace")
        name = as_bytes.decode(errors="replace")
    return name.removeprefix("b/")
