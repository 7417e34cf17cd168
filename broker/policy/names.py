"""How subjects and objects are spelt. A rule and a request must spell them alike, or a deny is lost."""

import re
from contextlib import suppress

from broker.policy import hosts
from broker.policy.patterns import matches

# Names that end in a slash are families. The objects of `approve` and `impersonate` are subjects.
OBJECTS = {
    "submit": ("kind/",),
    "run": ("executor/",),
    "delegate": ("executor/",),
    "call": ("model/", "tool/"),
    "connect": ("host/",),
    "deliver": ("repo/",),
    "read": ("spend/", "tasks/", "metrics"),
    "watch": ("screen/",),
    "control": ("screen/",),
    "admin": ("keys", "policy", "budgets", "tasks"),
}
CAN_WAIT = {"submit": "kind/", "call": "tool/", "deliver": "repo/"}
"""What an `ask` can hold for a person."""
BUILT_IN_TOOLS = ("shell", "read_file", "write_file", "edit_file", "search_files", "fetch")

_PREFIX = re.compile(r"(team|role|org|data|oidc):", re.IGNORECASE)
_FAMILIES = {name for names in OBJECTS.values() for name in names}


def subject(text: str) -> str:
    if not text.isprintable() or re.search(r"""[\s,;"“”\N{LEFT SINGLE QUOTATION MARK}]|^'""", text):
        raise ValueError(f"{text[:100]!r} has a space, a quote or a hidden character. Type the name again.")
    prefix = _PREFIX.match(text)
    return prefix[0].lower() + text[prefix.end() :] if prefix else text


def object(action: str, text: str) -> str:
    text = subject(text)
    family, slash, name = text.partition("/")
    family = family.lower() + slash
    if action in ("approve", "impersonate") or family not in _FAMILIES:
        return text
    if family in ("spend/", "tasks/", "screen/"):
        name = subject(name).removeprefix("team:")
    elif family == "repo/":
        name = name.lower()
    elif family == "host/":
        name = _host(name)
    elif family == "tool/" and name.lower() in BUILT_IN_TOOLS:
        name = name.lower()
    return family + name


def can_match(action: str, pattern: str) -> bool:
    """Whether this action is ever asked about an object of this form."""
    return action not in OBJECTS or any(overlaps(pattern, name) for name in OBJECTS[action])


def forms(action: str) -> str:
    return ", ".join(name + "NAME" * name.endswith("/") for name in OBJECTS[action])


def overlaps(pattern: str, name: str) -> bool:
    if not name.endswith("/"):
        return matches(pattern, name)
    start, wildcard, _ = pattern.partition("*")
    return (start.startswith(name) and pattern != name) or bool(wildcard and name.startswith(start))


def _host(name: str) -> str:
    with suppress(ValueError):
        if "*" not in name:
            return hosts.canonical(name)
        if re.fullmatch(r"[0-9a-f:*]+|[\w.*-]+", name, re.IGNORECASE):
            return name.encode("idna").decode().lower().removesuffix(".")
    raise ValueError(
        f"{name[:100]!r} is not a host. Write a name or an address alone, such as host/example.com or host/10.0.*; "
        "a port goes in the condition, as host.port == 443."
    )
