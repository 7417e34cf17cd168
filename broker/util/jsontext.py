"""JSON in and out, with refusals in the broker's own terms."""

import re
from codecs import BOM_UTF8
from typing import Any

import orjson

from broker.errors import BrokerError

# Each object or list takes some thirty times its text in memory.
MAX_CONTAINERS = 1_000_000
_ESCAPE = re.compile(rb"(?P<whole>\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        detail = f"This cannot be written as JSON ({error}). Keep nesting under 250 levels and text valid Unicode."
        raise BrokerError(422, "invalid_json", detail) from error


def encode_compactly(value: Any) -> bytes:
    """For bytes that are kept: `encode` takes at least 4 KB for any value."""
    return memoryview(encode(value)).tobytes()


def dumps(value: Any) -> str:
    return encode(value).decode()


def parse_object(text: bytes, *, from_agent: bool = False) -> dict[str, Any]:
    """An agent in JavaScript can cut an emoji in two, and cannot put that right, so the half becomes U+FFFD."""
    if len(text) > MAX_CONTAINERS and text.count(b"{") + text.count(b"[") > MAX_CONTAINERS:
        raise BrokerError(
            413, "too_many_values", f"The body has over {MAX_CONTAINERS:,} brackets. Send less at a time."
        )
    try:
        value = orjson.loads(text.removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if from_agent:
            return parse_object(_ESCAPE.sub(lambda escape: escape["whole"] or rb"\ufffd", text))
        raise BrokerError(422, "invalid_json", f"The body is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise BrokerError(422, "invalid_json", "The body must be a JSON object.")
    return value
