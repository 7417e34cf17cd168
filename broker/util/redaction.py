"""Takes configured secrets and the broker's own credentials out of text that is about to be stored or shown."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from broker.util.jsontext import dumps

MASK = "[redacted]"
# Masking a short value or one plain word, such as `postgres`, would mangle the prompts, files and patches that have it.
_ORDINARY = re.compile(r".{0,7}|[A-Za-z][a-z]{0,10}", re.DOTALL)
_CREDENTIAL = re.compile(r"hb[kt]_[0-9a-f]{48}")
_CREDENTIAL_BYTES = 52
_SCHEME = re.compile(r"^(bearer|basic|token) +", re.IGNORECASE)
_secrets: list[str] = []


def protect(secret: str) -> None:
    """Also hides it without its scheme, in an address, in JSON, and in JSON that is held as text in JSON."""
    bare = _SCHEME.sub("", secret.strip())
    if not _ORDINARY.fullmatch(bare):
        as_json = dumps(bare)[1:-1]
        forms = {bare, quote(bare, safe=""), as_json, dumps(as_json)[1:-1]}
        _secrets[:] = sorted({*_secrets, *forms}, key=len, reverse=True)


def redact(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, MASK)
    return _CREDENTIAL.sub(MASK, text)


def redact_file(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """A mask is as long as what it hides, so that a binary file keeps its layout."""

    def mask(length: int) -> bytes:
        return MASK.encode().ljust(length, b"*")[:length]

    secrets, credential = [secret.encode() for secret in _secrets], re.compile(_CREDENTIAL.pattern.encode())
    overlap, rest = max([_CREDENTIAL_BYTES, *map(len, secrets)]), b""
    for chunk in chunks:
        data = credential.sub(mask(_CREDENTIAL_BYTES), rest + chunk)
        for secret in secrets:
            data = data.replace(secret, mask(len(secret)))
        yield data[:-overlap]
        rest = data[-overlap:]
    yield rest
