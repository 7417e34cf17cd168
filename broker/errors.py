"""Refusals that reach a person. Each says what happened and what to do about it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


class BrokerError(Exception):
    """A refusal with an HTTP status and a stable code. Each API words it in its own protocol."""

    def __init__(self, status: int, code: str, detail: str, *, retry_after_s: int | None = None, **extra: Any) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.retry_after_s = retry_after_s
        self.extra = extra


class MustWait(Exception):
    """The work cannot go on yet, and nothing has gone wrong."""


class SetupError(Exception):
    """A config file, policy file or installation that the broker will not run with."""


class Unreachable(SetupError):
    """No answer came. A request that changes something may or may not have arrived."""


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Around imports that only an extra installs."""
    try:
        yield
    except ImportError as error:
        raise SetupError(f"{feature} needs more ({error}). Run: pip install '.[{extra}]' in a clone") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a name that is not known to those that are."""
    from difflib import get_close_matches  # A laptop's hook has no time for it.

    names = sorted(known)
    if near := get_close_matches(name[:100], names, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Known: {', '.join(names[:20])}." if names else "There are none."


def describe(error: "ValidationError", *prefix: str) -> str:
    """Names each bad field, and never its value, which may be a secret."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:10]:
        place = ".".join(str(part)[:100] for part in (*prefix, *fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            message = "unknown key; check its spelling or remove it"
        faults.append(f"{place}: {message}" if place else message)
    return "; ".join(faults)
