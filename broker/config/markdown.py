"""Markdown files that begin with YAML between two lines of `---`: playbooks and skills."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from broker.errors import SetupError

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?(.*)", re.DOTALL | re.MULTILINE)


def read_markdown(path: Path) -> tuple[dict[str, Any], str]:
    """The front matter and the text."""
    try:
        parts = _FRONT_MATTER.fullmatch(path.read_text("utf-8-sig"))
        head = parts and (YAML(typ="safe", pure=True).load(parts[1]) or {})
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
    except YAMLError as error:
        raise SetupError(f"{path}: the front matter is not valid YAML: {' '.join(str(error).split())}") from None
    if not parts or not isinstance(head, dict):
        raise SetupError(f"{path} must begin with its settings, as YAML between two lines of ---.")
    return head, parts[2].strip()
