"""Reads `broker.yaml`, with `${NAME}` and `${file:PATH}` filled in."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from broker.config import Config, location
from broker.config.base import Name
from broker.config.limits import BudgetConfig
from broker.config.operations import UNSET_URL
from broker.errors import SetupError, describe
from broker.util.redaction import protect

BUDGETS_FILE = "budgets.yaml"
BUDGETS = TypeAdapter(dict[Name, BudgetConfig], config=ConfigDict(defer_build=True))

_REFERENCE = re.compile(r"\$\{(file:)?([^}]+)\}")
# A word of the name says so, and the last does not say that it is only about a secret, as in KEY_VAULT_URL.
_SECRET_SOURCE = re.compile(
    r"(?!.*[_.-](?:name|id|region|host|type|dir|file|path|vault_url)$)"
    r"(?:.*(?:(?<![a-z])(?:api)?key|token|secret|passw(?:or)?d|credential)s?(?![a-z])|.*(?<![a-z])(?:pat|pass)$)",
    re.IGNORECASE,
)
_GENERATED = re.compile(r"(?=[a-zA-Z]*\d)(?=[A-Z\d]*[a-z])(?=[a-z\d]*[A-Z])[a-zA-Z\d]{20}")
_SECRET_NAME = re.compile(
    r"(?i:(?<![a-z])(api)?key|token|secret|password|(?<![a-z])auth|authorization|cookie)$|[a-z]Key$"
)
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12}", re.IGNORECASE)
# As in SORT_KEY: created_at. Such a word is in many prompts, all of which would be refused.
_DATA_KEY = re.compile(
    r"(?<![a-z])(?:sort|partition|range|shard|routing|cache|foreign|object|project)[_-]?key$", re.IGNORECASE
)
_IN_ADDRESS = re.compile(r"://[^/@:\s]*:([^/@\s]+)@|[?&][\w-]*(?:key|token|secret|password)=([^&\s]+)", re.IGNORECASE)


def load_config(path: Path, *, needs_secrets: bool = True) -> Config:
    """A command that calls nobody, such as a check of the policy in CI, does without the secrets."""
    if not path.is_file():
        raise SetupError(f"There is no config file at {path}. Run `broker init`, or name one with --config.")
    if not (settings := read_yaml(path)):
        raise SetupError(f"{path} is empty, as after a failed save. Restore it.")
    folder = location.starting_folder(path, _given_path(settings, "policies", path.resolve().parent))
    policies, data_dir = (_given_path(settings, name, folder) for name in ("policies", "data_dir"))
    context = {"folder": folder, "real_folder": path.resolve().parent, "policies": folder / policies}
    try:
        config = Config.model_validate(_filled(settings, folder, "", needs_secrets), context=context)
    except ValidationError as error:
        raise SetupError(f"{path}: {describe(error)}") from None
    config = config.model_copy(update=location.keep_installed(config, policies, data_dir))
    return config.with_saved_budgets(read_budgets(config.folder))


def read_budgets(folder: Path) -> dict[str, BudgetConfig]:
    """Those that were set in the console. `${…}` is not filled in, or whoever sets one could read any secret."""
    if not (path := folder / BUDGETS_FILE).exists():
        return {}
    if (entries := read_yaml(path)) is None and b"#" not in path.read_bytes():
        raise SetupError(f"{path} is empty, as after a failed save. Restore it, or delete it.")
    try:
        return BUDGETS.validate_python({} if entries is None else entries)
    except ValidationError as error:
        fix = "Write each budget as NAME: {for: …, limit_usd: 1500.50}, with no `budgets:` above them."
        raise SetupError(f"{path}: {describe(error)}. {fix}") from None


def _given_path(settings: Any, name: str, folder: Path) -> Path:
    """A setting's path, before it is made absolute. Validation reports one that is not a path."""
    given = settings.get(name) if isinstance(settings, dict) else None
    default: Path = Config.model_fields[name].default
    return Path(os.path.expanduser(_filled(given, folder, name, True))) if isinstance(given, str) else default


def read_yaml(path: Path, draft: str | None = None) -> Any:
    """Refuses a repeated key, which would otherwise drop a setting without a word. `draft` stands in for the file."""
    try:
        return YAML(typ="safe", pure=True).load(path.read_bytes() if draft is None else draft)
    except MarkedYAMLError as error:
        # The library's own text quotes the line and its values, which may hold a key.
        problem = str(error.problem).partition(" with value")[0]
        fix = "" if "duplicate" in problem else " Indent with spaces, and put quotes round a value with *, : or ${…}."
        raise SetupError(f"{path}, line {error.problem_mark.line + 1}: {problem}.{fix}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        cause = "a date that does not exist, a value that does not fit its !!tag, or too many levels"
        raise SetupError(f"{path} has {cause}.") from None
    except (YAMLError, OSError) as error:
        raise SetupError(f"{path} cannot be read as YAML ({error}). Save it as UTF-8.") from None


def _filled(value: Any, folder: Path, place: str, needs_secrets: bool) -> Any:
    if isinstance(value, dict):
        # A heading with nothing under it, as when every entry is commented out, is the same as no heading.
        entries = ((key, item) for key, item in value.items() if place or item is not None)
        return {key: _filled(item, folder, f"{place}.{key}".lstrip("."), needs_secrets) for key, item in entries}
    if isinstance(value, list):
        return [_filled(item, folder, place, needs_secrets) for item in value]
    if isinstance(value, str):
        try:
            value = _REFERENCE.sub(lambda reference: _look_up(reference, folder, place), value)
        except SetupError:
            is_target = place.startswith("notifications.") and place.endswith(".url")
            if needs_secrets or not (is_target or _SECRET_NAME.search(place) or re.search(r"\.(headers|env)\.", place)):
                raise
            return UNSET_URL if is_target else "unset" * 8
        if (_SECRET_NAME.search(place) and not _is_data_key(place, value)) or (
            ".headers." in place and _RANDOM.search(value)
        ):
            protect(value)
        for password, parameter in _IN_ADDRESS.findall(value):
            protect(password or parameter)
    return value


def _look_up(reference: re.Match[str], folder: Path, place: str) -> str:
    is_file, name = reference.groups()
    try:
        text = (folder / name).read_text("utf-8-sig").strip() if is_file else os.environ[name]
    except KeyError:
        raise SetupError(f"{place} needs the environment variable {name}, which is not set.") from None
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{place} needs the file {name}, which cannot be read: {error}") from None
    names = Path(name).name, place.rpartition(".")[2]
    is_named_so = any(_SECRET_SOURCE.match(each) and not _is_data_key(each, text) for each in names)
    is_secret = (is_named_so and not place.endswith("_tokens")) or (".env." in place and _GENERATED.search(text))
    if is_secret and not os.path.exists(text.partition(os.pathsep)[0]):
        protect(text)
    return text


def _is_data_key(name: str, value: str) -> bool:
    return bool(_DATA_KEY.search(name)) and not _RANDOM.search(value)
