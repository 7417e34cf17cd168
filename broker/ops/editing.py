"""The only files that the broker writes: the policy's, and `budgets.yaml`."""

import codecs
import io
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from broker.config import Config
from broker.config.limits import BudgetConfig
from broker.config.load import BUDGETS_FILE
from broker.errors import BrokerError
from broker.policy.enforcer import MODEL_FILE

Contents = dict[Path, bytes | None]
"""What each file is to hold. None removes it."""

_POLICY_NAME = re.compile(r"(?!\.|~\$)[^/\\]{1,200}\.csv", re.IGNORECASE)
_BUDGETS_HEADING = "# Budgets by name. The console writes this file. One here replaces its namesake in broker.yaml.\n"


def policy_folder(config: Config) -> Path:
    return config.policies.parent if config.policies.is_file() else config.policies


def why_read_only(config: Config, folder: Path) -> str | None:
    if config.cluster:
        return "Each node of a cluster reads its own copy of the files, so the broker does not save them."
    return None if os.access(folder, os.W_OK) else "The broker may not write to the folder with these files."


def policy_contents(config: Config, before: Mapping[str, str], after: Mapping[str, str]) -> Contents:
    """Only for the files that differ."""
    folder, contents = policy_folder(config), Contents()
    for name in after.keys() - {MODEL_FILE}:
        if not _POLICY_NAME.fullmatch(name):
            raise BrokerError(422, "invalid_policy", f"{name!r} is no name for a policy file. Write NAME.csv.")
        if config.policies.is_file() and name != config.policies.name:
            detail = f"The config names one policy file, {config.policies.name}, so {name} would not be read."
            raise BrokerError(422, "invalid_policy", detail)
    models = (file for file in sorted(folder.iterdir(), reverse=True) if file.name.lower() == MODEL_FILE)
    for name in {name for name, _ in before.items() ^ after.items()}:
        path = next(models, folder / name) if name == MODEL_FILE else folder / name
        contents[path] = _saved_like(path, after[name]) if name in after else None
    return contents


def budgets_contents(config: Config, name: str, budget: BudgetConfig | None) -> Contents:
    """`budgets.yaml` with this budget set or removed, and its comments kept."""
    path, yaml, text = config.folder / BUDGETS_FILE, YAML(pure=True), io.StringIO()
    yaml.width, yaml.preserve_quotes = 1000, True
    existing = yaml.load(path.read_bytes()) if path.exists() else None
    entries = existing or CommentedMap()
    entries.fa.set_block_style()
    if budget:
        entries[name] = yaml.load(f"{{{budget.as_text()}}}")
    else:
        entries.pop(name, None)
    if not entries:
        return {path: None}
    yaml.dump(entries, text)
    return {path: _saved_like(path, ("" if existing else _BUDGETS_HEADING) + text.getvalue())}


def write(contents: Contents) -> Contents:
    """Returns what undoes it. All are written in full before the first takes its place. Raises `OSError`."""
    earlier: Contents = {path: path.read_bytes() if path.exists() else None for path in contents}
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            if content is not None:
                target = path.resolve()
                drafts[target] = _draft(target, content)
        for target, draft in drafts.items():
            draft.replace(target)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    for path in (path for path, content in contents.items() if content is None):
        path.unlink(missing_ok=True)
    return earlier


def _draft(target: Path, content: bytes) -> Path:
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(13, f"{target.name} is read-only")
    draft = target.with_name(f".{target.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)
    return draft


def _saved_like(path: Path, text: str) -> bytes:
    """With the byte order mark and the line ends that the file has now, so that git shows only the edit."""
    old = path.read_bytes() if path.exists() else b""
    text = text.replace("\n", "\r\n") if b"\r\n" in old else text
    return text.encode("utf-8-sig" if old.startswith(codecs.BOM_UTF8) else "utf-8")
