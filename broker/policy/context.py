"""What a condition can see. Each field's value here is an example that gives its type."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from broker.errors import suggest

FIELDS: dict[str, dict[str, Any]] = {
    "task": {
        "kind": "",
        "team": "",
        "principal": "",
        "on_behalf_of": "",
        "labels": {},
        "data": [],
        "max_cost_usd": 1.0,
        "max_steps": 1,
        "timeout_s": 1.0,
    },
    "caller": {"name": "", "team": "", "roles": []},
    "executor": {"name": "", "adapter": "", "gated": True, "metered": True},
    "model": {"name": "", "provider": ""},
    "tool": {"name": "", "effect": ""},
    "host": {"name": "", "port": 0, "private": False},
    "budget": {"used": 0.0},
    "session": {"name": "", "client": "", "repo": "", "hooked": False},
}
NO_EXECUTOR = FIELDS["executor"]
"""What stands in where no executor is at work, as in a direct model call."""
UNBUDGETED = ("approve", "read", "watch", "control", "impersonate", "admin")
"""Actions that spend nothing, so that no budget covers them."""
NAMES = (*FIELDS, "args", "now")
_TYPES = ("int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type")

TEXT = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_LITERAL = rf"{TEXT}|-?\d[\d.]*|true\b|false\b"
_REFERENCE = re.compile(
    rf"""{TEXT}|(?<![\w.])(?P<name>\w+)\s*(?:\.\s*(?P<field>\w+)\b(?!\s*\()|\[\s*["'](?P<key>\w+)["']\s*\])"""
    rf"(?:\s*(?:[=!<>]=|[<>])\s*(?P<literal>{_LITERAL})(?=\s*(?:$|&&|\|\||\))))?"
)
MACRO = r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(\s*(\w+)\s*,"


def check(text: str, variables: Iterable[str]) -> None:
    """Raises ValueError for a name that does not exist, or a comparison that no value could meet."""
    bound = set(re.findall(MACRO, text))
    for name in variables:
        if name not in (*NAMES, *_TYPES, *bound):
            raise ValueError(f"{name!r} is not known in a condition. {suggest(name, NAMES)} Text needs 'quotes'.")
    for name, field, literal in references(text):
        if name in FIELDS and name not in bound:
            if field not in FIELDS[name]:
                raise ValueError(f"{name}.{field} is not known in a condition. {suggest(field, FIELDS[name])}")
            if literal and (wanted := _kind(FIELDS[name][field])) != _kind_of_literal(literal):
                raise ValueError(f"{name}.{field} is {wanted}, so it cannot be compared with {literal}.")


def check_values(name: str, values: Mapping[str, Any]) -> None:
    """Raises ValueError for made-up facts that no real decision could have."""
    for field, value in values.items() if name in FIELDS else ():
        if field not in FIELDS[name]:
            raise ValueError(f"{name}.{str(field)[:100]} is not known. {suggest(str(field), FIELDS[name])}")
        if _kind(value) != (wanted := _kind(FIELDS[name][field])):
            raise ValueError(f"{name}.{field} must be {wanted}.")


def references(text: str) -> Iterator[tuple[str, str, str | None]]:
    """Each `name.field` outside quotes, with the literal that it is compared to."""
    for found in _REFERENCE.finditer(text):
        if found["name"]:
            yield found["name"], found["field"] or found["key"], found["literal"]


def seen_by(action: str, object: str) -> set[str]:
    """The names that have a value when a rule with this action and object is asked."""
    calling = {"model"} if object.startswith("model/") else {"tool", "args"}
    own = {
        "call": calling if object.startswith(("model/", "tool/")) else {"model", "tool", "args"},
        "approve": {"tool", "args"},
        "connect": {"host"},
        "deliver": {"args"},
        "*": set(NAMES),
    }
    working = set() if action in ("submit", "impersonate", "read", "admin") else {"executor"}
    return {"task", "caller", "budget", "session", "now"} | working | own.get(action, set())


def _kind(value: Any) -> str:
    return {str: "text", bool: "true or false", list: "a list", dict: "a map"}.get(type(value), "a number")


def _kind_of_literal(literal: str) -> str:
    return _kind("" if literal[0] in "'\"" else True if literal.isalpha() else 0)


def without_texts(text: str) -> str:
    return re.sub(TEXT, "''", text)
