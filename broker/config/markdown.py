"""Markdown files that begin with YAML between two lines of `---`: playbooks and skills."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from broker.errors import SetupError

FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?(.*)", re.DOTALL | re.MULTILINE)


def read_markdown(path: Path) -> tuple[dict[str, Any], str]:
    """The front matter and the text."""
    front_matter, text = split_markdown(path)
    try:
        return parse_front_matter(front_matter), text
    except ValueError as error:
        raise SetupError(f"{path}: the front matter is not valid YAML: {error}") from None


def split_markdown(path: Path) -> tuple[str, str]:
    try:
        parts = FRONT_MATTER.fullmatch(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
    if not parts:
        raise SetupError(f"{path} must begin with its settings, as YAML between two lines of ---.")
    return parts[1], parts[2].strip()


def parse_front_matter(text: str) -> dict[str, Any]:
    """Raises `ValueError`."""
    try:
        head = YAML(typ="safe", pure=True).load(text) or {}
    except (YAMLError, RecursionError, TypeError, LookupError) as error:
        raise ValueError(" ".join(str(error).split())) from None
    if not isinstance(head, dict):
        raise ValueError("write each setting as `name: value`")
    return head
