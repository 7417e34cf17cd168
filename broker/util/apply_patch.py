"""The patch format that OpenAI's models write, as the writes and edits that policy judges."""

import re
from typing import Any

Call = tuple[str, dict[str, Any]]

# As lenient as the agents' own readers, so that no header which they accept is missed.
_HEADER = re.compile(r"^[^\S\n]*\*\*\* (Add File|Update File|Delete File|Move to):(.*)$", re.MULTILINE)


def calls_in_patch(patch: str) -> list[Call]:
    _, *parts = _HEADER.split(patch)
    found: list[Call] = []
    for action, name, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        lines, path = body.split("\n"), name.strip()
        old, new = ("".join(f"{line[1:]}\n" for line in lines if line[:1] in (sign, " ")) for sign in "-+")
        if action == "Update File":
            found.append(("edit_file", {"path": path, "old": old, "new": new}))
        else:
            found.append(("write_file", {"path": path, "content": new}))
    return found


def patch_for(tool: str, args: dict[str, Any]) -> str:
    """A call of `write_file` or `edit_file`, as a patch."""
    if tool == "write_file":
        lines = [f"*** Add File: {args['path']}", *(f"+{line}" for line in args["content"].splitlines())]
    else:
        lines = [f"*** Update File: {args['path']}", "@@", f"-{args['old']}", f"+{args['new']}"]
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])
