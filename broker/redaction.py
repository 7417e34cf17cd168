"""Takes configured secrets and the broker's own credentials out of text that is about to be stored or shown."""

import re

from broker.jsontext import dumps

MASK = "[redacted]"
# Masking shorter values would mangle ordinary words.
SHORTEST_SECRET = 8
_CREDENTIAL = re.compile(r"hb[kt]_[0-9a-f]{48}")
_secrets: list[str] = []


def protect(secret: str) -> None:
    if len(secret) >= SHORTEST_SECRET:
        as_json = dumps(secret)[1:-1]
        _secrets[:] = sorted({*_secrets, secret, as_json}, key=len, reverse=True)


def redact(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return _CREDENTIAL.sub(MASK, text)
