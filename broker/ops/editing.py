"""The only files that the broker writes: the policy's, its tests, and `budgets.yaml`."""

import codecs
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from broker.config import Config
from broker.config.limits import BudgetConfig
from broker.config.load import BUDGETS, BUDGETS_FILE, read_budgets
from broker.errors import BrokerError, SetupError
from broker.policy.cases import case_files, parse_cases
from broker.policy.enforcer import MODEL_FILE
from broker.util import yaml_lines

Contents = dict[Path, bytes | None]
"""What each file is to hold. None removes it."""

_POLICY_NAME = re.compile(r"(?!\.|~\$)[^/\\]{1,200}\.csv", re.IGNORECASE)
_TESTS_NAME = re.compile(r"test[\w .-]{0,200}\.ya?ml", re.IGNORECASE)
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


def read_tests(config: Config) -> dict[str, str]:
    """The files of cases. Other YAML files can lie beside the policy, such as a config with keys in it."""
    texts = {}
    for file in case_files(policy_folder(config)):
        with suppress(SetupError, OSError, UnicodeError):
            if _TESTS_NAME.fullmatch(file.name) or parse_cases(file):
                texts[file.name] = _read_text(file)
    return texts


def changed_tests(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """The new text of each file that differs, which is empty for one that goes. Raises `BrokerError`."""
    if odd := [name for name in after.keys() - before.keys() if not _TESTS_NAME.fullmatch(name)]:
        raise BrokerError(422, "invalid_policy", f"{odd[0]!r} is no name for a file of tests. Write tests-NAME.yaml.")
    texts = dict.fromkeys(before, "") | {name: text.replace("\r\n", "\n") for name, text in after.items()}
    return {name: text if text.strip() else "" for name, text in texts.items() if text != before.get(name, "")}


def tests_contents(config: Config, changed: Mapping[str, str]) -> Contents:
    paths = {policy_folder(config) / name: text for name, text in changed.items()}
    return {path: _saved_like(path, text) if text else None for path, text in paths.items()}


def budgets_contents(config: Config, name: str, budget: BudgetConfig | None) -> Contents:
    """`budgets.yaml` with this budget set or removed, and its comments kept."""
    path, before = config.folder / BUDGETS_FILE, read_budgets(config.folder)
    text = _read_text(path) if path.exists() else _BUDGETS_HEADING
    edited = yaml_lines.with_entry(text, name, f"{{{budget.as_text()}}}" if budget else None)
    expected = {key: value for key, value in (before | {name: budget}).items() if value}
    if not _holds(edited, expected):
        # Others share the entry's anchor or its line, so each is written out.
        edited = yaml_lines.flattened(text, {key: f"{{{value.as_text()}}}" for key, value in expected.items()})
    return {path: _saved_like(path, edited) if edited.strip() and edited != _BUDGETS_HEADING else None}


def _holds(text: str, budgets: Mapping[str, BudgetConfig]) -> bool:
    try:
        return BUDGETS.validate_python(YAML(typ="safe", pure=True).load(text) or {}) == budgets
    except (YAMLError, ValueError):
        return False


def _read_text(path: Path) -> str:
    """In the encodings that YAML has."""
    is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return path.read_text("utf-16" if is_wide else "utf-8-sig")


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
