"""Knows the config's secrets and the broker's own credentials, and finds or masks them in text."""

import re
from collections.abc import Collection, Iterable
from typing import Any
from urllib.parse import quote

from broker.errors import BrokerError
from broker.util.jsontext import dumps, loads

MASK = "[redacted]"
# A short value or one plain word, such as `postgres`, is in too many prompts and files to be treated as a secret.
_ORDINARY = re.compile(r".{0,7}|[A-Za-z][a-z]{0,10}", re.DOTALL)
# What stands in for a key where none is needed, or none is known yet: `not-needed`, `YOUR_API_KEY`, `sk-xxxx`.
_PLACEHOLDER = re.compile(
    r"(?:sk|ant|proj|api|key|token|secret|password|your|my|some|any|the|here|goes|insert|enter|replace|change|me|this"
    r"|no|not|none|needed|required|used|unused|set|unset|empty|dummy|fake|test|example|placeholder|todo|local|lm|studio"
    r"|abc|1234?(?:5678)?|x|0|[\W_])+",
    re.IGNORECASE,
)
_CREDENTIAL = re.compile(r"hb[kt]_[0-9a-f]{48}")
_CREDENTIAL_CHARS = 52
_SCHEME = re.compile(r"^(bearer|basic|token) +", re.IGNORECASE)

_secrets: list[str] = []


def protect(secret: str) -> None:
    _secrets[:] = _known_with([secret])


def _known_with(secrets: Iterable[str]) -> list[str]:
    """Each is also known without its scheme, in an address, in JSON, and in JSON that is held as text in JSON."""
    known = set(_secrets)
    for secret in secrets:
        bare = _SCHEME.sub("", secret.strip())
        if not (_ORDINARY.fullmatch(bare) or _PLACEHOLDER.fullmatch(bare)):
            as_json = dumps(bare)[1:-1]
            known |= {bare, quote(bare, safe=""), as_json, dumps(as_json)[1:-1]}
    return sorted(known, key=len, reverse=True)


def redact(text: str, also: Collection[str] = ()) -> str:
    """`also` is for short-lived secrets, which would pile up if each were protected."""
    for secret in _known_with(also) if also else _secrets:
        text = text.replace(secret, MASK)
    return _CREDENTIAL.sub(MASK, text)


def redact_json(text: str) -> str:
    """Masks only inside strings, so that it stays JSON and its numbers stay as they are."""
    return dumps(_redacted(loads(text))) if _has_secret(text) else text


def redact_object(value: dict[str, Any]) -> dict[str, Any]:
    masked: dict[str, Any] = _redacted(value) if _has_secret(dumps(value)) else value
    return masked


def refuse_secrets(value: Any) -> None:
    """For what a caller sends, which is never rewritten. Raises `BrokerError`, naming the place."""
    pending = [("", value)] if _has_secret(dumps(value)) else []
    for place, item in pending:
        if isinstance(item, str) and _has_secret(item):
            fix = "Take it out. An agent that needs it gets it from `env` in the config."
            detail = f"{redact(place[1:])[:200]}: this has a key or a secret of this installation in it. {fix}"
            raise BrokerError(422, "secret_in_request", detail)
        if isinstance(item, dict):
            pending += [(f"{place}.{key}", part) for key, inner in item.items() for part in (key, inner)]
        elif isinstance(item, list):
            pending += [(f"{place}.{index}", inner) for index, inner in enumerate(item)]


def secrets_in(chunks: Iterable[bytes]) -> set[str]:
    """The secrets that a file has, and `MASK` if it has that."""
    wanted = {secret: secret.encode() for secret in (*_secrets, MASK)}
    found, rest, overlap = set[str](), b"", max(_CREDENTIAL_CHARS, *map(len, wanted.values()))
    for chunk in chunks:
        data = rest + chunk
        found.update(secret for secret, encoded in wanted.items() if encoded in data)
        found.update(_CREDENTIAL.findall(data.decode("latin-1")))
        rest = data[-overlap:]
    return found


def _has_secret(text: str) -> bool:
    return any(map(text.__contains__, _secrets)) or _CREDENTIAL.search(text) is not None


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {redact(key): _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value
