"""A unified diff as a page shows it: file by file, in colour, with line numbers."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from broker.console import highlighting
from broker.console.formats import MAX_CHARS, unmasked

MAX_LINES = 5000
_HUNK = re.compile(r"^(@@ -(\d{1,18})(?:,\d+)? \+(\d{1,18}).*)\n?", re.MULTILINE)
# As a policy's diff, and an approval's, name their files.
_PLAIN_HEAD = re.compile(r"^(?:diff |--- a/.*\n\+\+\+ b/(?=.*\n@@ ))(.*)\n", re.MULTILINE)
_NOTES = {"new file": "added", "deleted file": "deleted", "GIT binary": "binary", "new mode": "mode changed"}


class Line(NamedTuple):
    kind: str
    text: str
    old: int | None = None
    new: int | None = None


@dataclass
class File:
    """One file's part of a diff."""

    path: str
    notes: list[str]
    hunks: str

    def count(self, sign: str) -> int:
        """Inside a hunk, a line that starts with `+++` is an addition like any other."""
        return self.hunks.count(f"\n{sign}")

    def lines(self) -> list[Line]:
        shown = "\n".join(self.hunks[:MAX_CHARS].split("\n", MAX_LINES)[:MAX_LINES])
        parts = _HUNK.split(unmasked(shown))[1:]
        bodies = [body.removesuffix("\n").split("\n") for body in parts[3::4]]
        # A lexer needs each side of a hunk by itself: the two mixed are no program.
        sides = [_side(body, signs) for body in bodies for signs in (" -", " +")]
        coloured, found = iter(highlighting.lines(self.path.rpartition("/")[2], *sides)), list[Line]()
        for header, old, new, body in zip(parts[::4], parts[1::4], parts[2::4], bodies, strict=True):
            found += [Line("hunk", header), *_numbered(body, int(old), int(new), next(coloured), next(coloured))]
        if self.hunks[len(shown) :].strip():
            found.append(Line("hunk", "… and more, which is too long to show here"))
        return found


def by_file(diff: str) -> list[File]:
    if not diff.startswith("diff --git "):
        _, *parts = _PLAIN_HEAD.split(diff)
        return [File(path, [], hunks) for path, hunks in zip(parts[::2], parts[1::2], strict=True)]
    files = []
    for part in f"\n{diff}".split("\ndiff --git ")[1:]:
        head, mark, hunks = part.partition("\n@@ ")
        names, *others = head.split("\n", 6)
        notes = [note for line in others for start, note in _NOTES.items() if line.startswith(start)]
        files.append(File(_path(names), notes, mark[1:] + hunks))
    return files


def _side(body: list[str], signs: str) -> str:
    return "\n".join(line[1:] for line in body if line.startswith(tuple(signs)))


def _numbered(body: list[str], old: int, new: int, before: list[Markup], after: list[Markup]) -> list[Line]:
    found, old_lines, new_lines = [], enumerate(before, old), enumerate(after, new)
    for line in body:
        sign = line[:1]
        old_number, text = next(old_lines) if sign in (" ", "-") else (None, Markup.escape(line[1:]))
        new_number, text = next(new_lines) if sign in (" ", "+") else (None, text)
        found.append(Line({"+": "added", "-": "removed"}.get(sign, ""), sign + text, old_number, new_number))
    return found


def _path(names: str) -> str:
    """Patches have no renames, so both halves name the same file. Git quotes unusual bytes as C does."""
    name = names[len(names) // 2 + 1 :]
    if name.startswith('"'):
        as_bytes = name[1:-1].encode().decode("unicode_escape", "replace").encode("latin-1", "replace")
        name = as_bytes.decode(errors="replace")
    return name.removeprefix("b/")
