"""What a call would do to a file, for the person who approves it."""

import io
from difflib import unified_diff

from broker.executor import Json
from broker.util.redaction import redact
from broker.workspaces.tree import PathError
from broker.workspaces.workspace import Workspace

MAX_FILE_BYTES = 2**20
# Matching lines takes quadratic time at worst, so a longer change is shown as one block.
MAX_MATCHED_LINES = 400
CONTEXT_LINES = 3


def of_call(tool: str | None, args: Json, workspace: Workspace | None) -> str | None:
    """Without the workspace, which goes on changing after the decision, a write has nothing to be compared with."""
    path, old, new = str(args.get("path")), args.get("old"), args.get("new")
    if tool == "write_file" and workspace:
        old, new = _present(workspace, path), args.get("content")
    elif tool != "edit_file":
        return None
    return unified(path, old, new) if isinstance(old, str) and isinstance(new, str) else None


def unified(path: str, old: str, new: str) -> str:
    before, after = (io.StringIO(text, newline="\n").readlines() for text in (old, new))
    start = max(_shared(before, after) - CONTEXT_LINES, 0)
    end = max(_shared(before[start:][::-1], after[start:][::-1]) - CONTEXT_LINES, 0)
    before, after = before[start : len(before) - end], after[start : len(after) - end]
    if max(len(before), len(after)) > MAX_MATCHED_LINES:
        changes = [*(f"-{line}" for line in before), *(f"+{line}" for line in after)]
    else:
        changes = list(unified_diff(before, after, n=MAX_MATCHED_LINES))[3:]
    ranges = (f"{start + bool(lines)},{len(lines)}" for lines in (before, after))
    head = "--- a/{0}\n+++ b/{0}\n@@ -{1} +{2} @@\n".format(path.replace("\n", "\\n"), *ranges)
    return head + "".join(line.removesuffix("\n") + "\n" for line in changes) if changes else ""


def _shared(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _present(workspace: Workspace, path: str) -> str | None:
    try:
        with workspace.open(path) as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (PathError, OSError):
        return ""
    return redact(content.decode(errors="replace")) if len(content) <= MAX_FILE_BYTES else None
