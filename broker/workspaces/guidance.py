"""What a repository tells agents: its instruction files and skills. They are read as text, and nothing in them runs."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from broker.workspaces.tree import PathError, printable, relative_path
from broker.workspaces.workspace import Workspace

INSTRUCTION_FILES = (
    *("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md", "GEMINI.md"),
    *(".github/copilot-instructions.md", ".cursorrules"),
)
RULES_FOLDER = ".claude/rules"
SKILL_FOLDERS = tuple(
    f".{owner}/skills" for owner in ("agents", "claude", "codex", "gemini", "github", "opencode", "pi")
)
MAX_FILE_BYTES = 32_768
MAX_TOTAL_CHARS = 65_536
MAX_FILES = 100
MAX_LINKS = 8
_PLACES = (*INSTRUCTION_FILES, RULES_FOLDER, *SKILL_FOLDERS)
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_IMPORT = re.compile(r"(?<!\S)@([\w./-]+\.md)\b")


def may_have_guidance(workspace: Workspace) -> bool:
    """Most tasks have a few files of data or none, and are spared a search of a dozen places."""
    if workspace.source or workspace.follows:
        return True
    if not workspace.given_files:
        return False
    return not workspace.is_unwritten or any(relative_path(path).startswith(_PLACES) for path in workspace.given_files)


class Guidance:
    """Reads only what the task may read, and follows a link only within the workspace."""

    def __init__(self, workspace: Workspace, may_read: Callable[[str], bool]) -> None:
        self._workspace, self._may_read = workspace, may_read

    def instructions(self) -> Iterator[str]:
        """Each text once, though a repository that serves several agents often links, copies or imports it."""
        rules = [f"{RULES_FOLDER}/{name}" for name in self._names(RULES_FOLDER) if name.endswith(".md")]
        paths, room = [*INSTRUCTION_FILES, *rules], MAX_TOTAL_CHARS
        seen = {""}
        for path in islice(paths, MAX_FILES):
            if (text := self.read(path).strip()) in seen:
                continue
            seen.add(text)
            if (room := room - len(text)) < 0:
                yield f"Read {path} too."
                continue
            yield f"{path} follows. One nearer to a file overrides it, as does the task.\n{text}"
            imported = (posixpath.join(posixpath.dirname(path), name) for name in _IMPORT.findall(_CODE.sub("", text)))
            paths += map(posixpath.normpath, imported)

    def skills(self) -> dict[str, str]:
        """The path of each one's SKILL.md, by name. Of two with one name, the first counts."""
        found: dict[str, str] = {}
        for folder in SKILL_FOLDERS:
            for name in self._names(folder):
                if len(found) < MAX_FILES and name not in found and self.read(path := f"{folder}/{name}/SKILL.md"):
                    found[name] = self._followed(path)
        return found

    def read(self, path: str) -> str:
        """Empty if there is no such file for this task."""
        with suppress(PathError):
            self._workspace.check(path, write=False)
            with self._workspace.open(real := self._followed(path)) as file:
                if all(map(self._may_read, {path, real})):
                    text = re.sub(r"\r\n?", "\n", file.read(MAX_FILE_BYTES).decode("utf-8-sig", "replace"))
                    return text + (f"\n[It goes on. Read the rest in {real}.]" if file.read(1) else "")
        return ""

    def _names(self, folder: str) -> list[str]:
        workspace = self._workspace
        if workspace.is_unwritten:
            paths = [path for path in workspace.given_files if path.startswith(f"{folder}/")]
            return sorted({path.removeprefix(f"{folder}/").partition("/")[0] for path in paths})[:MAX_FILES]
        with suppress(PathError):
            entries = islice(workspace.walk(lambda _: False, self._followed(folder)), MAX_FILES)
            return [posixpath.basename(path) for path, _ in entries if path == printable(path)]
        return []

    def _followed(self, path: str) -> str:
        """Raises `PathError` for a link that leads out of the workspace."""
        workspace, path = self._workspace, relative_path(path)
        for _ in range(0 if workspace.is_unwritten else MAX_LINKS):
            parts = path.split("/")
            above = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
            if not (link := next((each for each in above if posixpath.islink(workspace.root / each)), None)):
                break
            target = posixpath.join(posixpath.dirname(link), workspace.read_link(link))
            path = relative_path(target + path.removeprefix(link))
        return path
