"""Reads the policy files. Casbin's own loader drops rules without a word, so it never sees them."""

import csv
import hashlib
import io
from pathlib import Path
from typing import cast, get_args

from broker.errors import SetupError, suggest
from broker.policy import Policy
from broker.policy.conditions import Condition
from broker.policy.rules import ACTIONS, Effect, Rule


def load_policy(folder: Path) -> Policy:
    paths = sorted(path for path in folder.glob("*") if path.suffix.lower() == ".csv")
    if not paths:
        raise SetupError(f"There is no policy file (*.csv) in {folder}. `broker init` writes one.")
    rules: list[Rule] = []
    links: list[tuple[str, str]] = []
    version = hashlib.sha256()
    for path in paths:
        try:
            text = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SetupError(f"{path} cannot be read ({error}). Save it as CSV in UTF-8.") from None
        version.update(f"{path.name}\0{text}\0".encode())
        for number, line in enumerate(io.StringIO(text), 1):
            place = f"{path.name}:{number}"
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            try:
                _read_line(line.strip(), place, rules, links)
            except (ValueError, csv.Error) as error:
                raise SetupError(f"{place}: {error}") from None
    return Policy(rules, links, version.hexdigest()[:16])


def _read_line(line: str, place: str, rules: list[Rule], links: list[tuple[str, str]]) -> None:
    fields = [field.strip() for field in next(csv.reader([line], skipinitialspace=True, strict=True))]
    while fields and not fields[-1]:
        fields.pop()
    if not fields:
        return
    kind, values = fields[0].lower(), fields[1:]
    if kind == "g" and len(values) == 2 and all(values):
        links.append((values[0], values[1]))
    elif kind == "p" and len(values) in (4, 5) and all(values):
        rules.append(_rule(place, *values))
    else:
        raise ValueError(
            "expected `p, subject, action, object, effect[, condition]` or `g, member, role`. "
            "Put double quotes round a condition that has a comma."
        )


def _rule(place: str, subject: str, action: str, object: str, effect: str, condition: str = "") -> Rule:
    action, effect = action.lower(), effect.lower()
    if action not in (*ACTIONS, "*"):
        raise ValueError(f"{action!r} is not an action. {suggest(action, ACTIONS)}")
    if effect not in get_args(Effect):
        raise ValueError(f"{effect!r} is not an effect. Write allow, deny or ask.")
    return Rule(subject, action, object, cast(Effect, effect), Condition(condition) if condition else None, place)
