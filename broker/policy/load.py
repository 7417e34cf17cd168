"""Reads the policy files. Casbin's own loader drops rules without a word, so it never sees them."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import cast, get_args

from broker.errors import SetupError, suggest
from broker.policy import Policy, names, rows
from broker.policy.conditions import Condition
from broker.policy.enforcer import MODEL_FILE
from broker.policy.roles import DATA
from broker.policy.rules import ACTIONS, Effect, Rule

MAX_FILE_BYTES = 16 * 2**20
MAX_FAULTS = 20


def load_policy(path: Path) -> Policy:
    return parse_policy(read_files(path))


def read_files(path: Path) -> dict[str, str]:
    """One file, or every *.csv in a folder but the copies that editors keep, and the model beside them."""
    found = [file for file in sorted(path.glob("*")) if file.suffix.lower() == ".csv"]
    paths = [path] if path.is_file() else [file for file in found if not file.name.startswith((".", "~$"))]
    if not paths:
        raise SetupError(f"There is no policy file (*.csv) in {path}. `broker init` writes one.")
    return {file.name: _read(file) for file in paths} | read_model(path)


def read_model(path: Path) -> dict[str, str]:
    beside = (path.parent if path.is_file() else path).glob("*")
    found = [file for file in sorted(beside) if file.name.lower() == MODEL_FILE]
    return {MODEL_FILE: _read(found[-1])} if found else {}


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SetupError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB. Split it in several files.")
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path.name}:{line}: the file is not in UTF-8. Save it as CSV UTF-8.") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None


def parse_policy(files: Mapping[str, str]) -> Policy:
    """Raises `SetupError`, with a line for each fault."""
    reader, faults = _Reader(), []
    for name, text in sorted(files.items()):
        if not text.strip("\ufeff\0 \t\r\n"):
            faults.append(f"{name}:1: the file is empty, as after a failed save. Restore it, or delete it.")
        elif name == MODEL_FILE:
            continue
        at_top = True
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            try:
                line = rows.content(line.rstrip("\n"))
                if line and not (at_top and rows.is_heading(line)):
                    at_top = False
                    reader.read(line, f"{name}:{number}")
            except ValueError as error:
                faults.append(f"{name}:{number}: {error}")
            if len(faults) >= MAX_FAULTS:
                raise SetupError("\n".join([*faults, "There may be more."]))
    if faults:
        raise SetupError("\n".join(faults))
    return Policy(reader.rules, reader.links, version_of(files), files)


def version_of(files: Mapping[str, str]) -> str:
    content = "".join(f"{name}\0{text}\0" for name, text in sorted(files.items()))
    return hashlib.sha256(content.encode()).hexdigest()[:16]


class _Reader:
    """Gathers the rules and role links of all the files."""

    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.links: list[tuple[str, str]] = []
        self._conditions: dict[str, Condition] = {}
        self._subjects: dict[str, str] = {}
        self._spellings: dict[str, tuple[str, str]] = {}

    def read(self, line: str, place: str) -> None:
        (kind, *values), readings = rows.cells(line)
        if kind.lower() == "g" and len(values) == 2 and all(values):
            member, role = (self._subject(value, place) for value in values)
            if "*" in role:
                raise ValueError(f"the role {role!r} has a *. Write a line for each role.")
            self.links.append((_folded(member), role))
        elif kind.lower() == "p" and len(values) == 4 and all(values):
            self.rules.append(self._rule(place, values, readings))
        else:
            raise ValueError(f"a cell is missing, or there is one too many. {rows.FORMS}")

    def _rule(self, place: str, values: list[str], readings: list[str]) -> Rule:
        action, effect = values[1].lower(), values[3].lower()
        if action not in (*ACTIONS, "*"):
            raise ValueError(f"{action[:100]!r} is not an action. {suggest(action, ACTIONS)}")
        if effect not in get_args(Effect):
            raise ValueError(f"{effect[:100]!r} is not an effect. Write allow, deny or ask.")
        subject, object = self._subject(values[0], place), names.object(action, values[2])
        # An allow that matches nothing is harmless, and `broker policy check` points it out.
        if effect != "allow" and not names.can_match(action, object):
            raise ValueError(
                f"this {effect} would never match {object!r}. The objects of {action} are {names.forms(action)}."
            )
        if effect == "ask" and not _can_wait(action, object):
            raise ValueError(
                "only `submit`, `deliver` and `call tool/NAME` can wait for approval. Write allow or deny."
            )
        return Rule(_folded(subject), action, object, cast(Effect, effect), self._condition(readings), place)

    def _subject(self, text: str, place: str) -> str:
        if text in self._subjects:
            return self._subjects[text]
        name = names.subject(text)
        # An identity provider's subjects can rightly differ in case alone, and a data class may have any case.
        if not name.startswith(("oidc:", DATA)):
            first, first_place = self._spellings.setdefault(name.casefold(), (name, place))
            if first != name:
                raise ValueError(f"{name!r} is spelt {first!r} at {first_place}. Use the same letter case in both.")
        self._subjects[text] = name
        return name

    def _condition(self, readings: list[str]) -> Condition | None:
        faults = []
        for text in readings:
            text = text.lower() if text.lower() in ("true", "false") else text
            try:
                if text not in self._conditions:
                    self._conditions[text] = Condition(text)
                return self._conditions[text]
            except ValueError as fault:
                faults.append(fault)
        if faults:
            raise faults[0]
        return None


def _folded(subject: str) -> str:
    return subject.lower() if subject.startswith(DATA) else subject


def _can_wait(action: str, object: str) -> bool:
    return any(action in (each, "*") and names.overlaps(object, family) for each, family in names.CAN_WAIT.items())
