"""Edits one entry of a YAML mapping, and leaves every other line as it is.

A round trip through the parser would drop the comments that follow the entry, which are about the next one.
"""

import json
import re
from collections.abc import Iterable, Mapping

from ruamel.yaml import YAML

_COMMENT = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'[^']*'|[^#]|(?<=\S)#)*+(#.*)""")


def with_entry(text: str, name: str, value: str | None) -> str:
    """The entry becomes one line, with the comments that it had. None removes it.

    Anchors and entries that share a line are not seen, so read the result back.
    """
    root = YAML(typ="safe", pure=True).compose(text)
    keys = [key for key, _ in root.value] if root and root.id == "mapping" else []
    lines = text.removesuffix("\n").split("\n")
    if not keys:
        lines = [line for line in lines if _is_remark(line)]
    starts = {key.value: key.start_mark.line for key in keys}
    start = starts.get(name, len(lines))
    end = min((line for line in starts.values() if line > start), default=len(lines))
    while end > start and _is_remark(lines[end - 1]):
        end -= 1
    comments = _comments(lines[start:end])
    indent = " " * keys[0].start_mark.column if keys else ""
    lines[start:end] = ["  ".join([f"{indent}{_key(name)}: {value}", *comments])] if value else []
    return "".join(f"{line}\n" for line in lines)


def flattened(text: str, entries: Mapping[str, str]) -> str:
    """The text's comments, and then these entries in place of its own."""
    lines = [*_comments(text.split("\n")), *(f"{_key(name)}: {value}" for name, value in entries.items())]
    return "".join(f"{line}\n" for line in lines)


def _comments(lines: Iterable[str]) -> list[str]:
    return [found[1] for line in lines if (found := _COMMENT.match(line))]


def _is_remark(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _key(name: str) -> str:
    """Without quotes, YAML would read some names as a number, a date or a truth value."""
    return name if name[0].isalpha() and name.lower() not in ("true", "false", "null") else json.dumps(name)
