"""JSON in and out, with refusals in the broker's own terms."""

import re
from codecs import BOM_UTF8
from dataclasses import fields, is_dataclass
from decimal import Decimal
from math import isfinite
from typing import Any

import msgspec
import orjson

from broker.errors import BrokerError

# Each object or list takes some thirty times its text in memory.
MAX_CONTAINERS = 1_000_000
SLICE_BYTES = 2**16
NEGLIGIBLE = Decimal("1e-9")
_ESCAPE = re.compile(rb"(?P<whole>\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


# orjson would read an integer beyond 64 bits, such as a SIM card's number, as a float.
loads = msgspec.json.Decoder().decode
"""Raises `ValueError`, or `RecursionError` for text that is nested too deeply."""


class DigitsLost(Exception):
    """A number that a float would change by more than rounding far behind the point."""


def _exactly(text: str) -> float | int:
    number, written = float(text), Decimal(text)
    if isfinite(number) and abs(Decimal(repr(number)) - written) < NEGLIGIBLE:
        return number
    if isfinite(number) and written == int(written):
        return int(written)
    raise DigitsLost(text[:60])


loads_exactly = msgspec.json.Decoder(float_hook=_exactly).decode
"""`loads`, for a value that will be vouched for. Also raises `DigitsLost`."""


def encode(value: Any, *, sort_keys: bool = False) -> bytes:
    option = orjson.OPT_SORT_KEYS if sort_keys else None
    try:
        try:
            return orjson.dumps(value, option=option)
        except orjson.JSONEncodeError:
            return orjson.dumps(_with_long_integers(value), option=option)
    except (orjson.JSONEncodeError, RecursionError) as error:
        detail = f"This cannot be written as JSON ({error}). Keep nesting under 250 levels and text valid Unicode."
        raise BrokerError(422, "invalid_json", detail) from error


def _with_long_integers(value: Any) -> Any:
    """orjson writes an integer beyond 64 bits only as a fragment."""
    if isinstance(value, dict):
        return {key: _with_long_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_long_integers(item) for item in value]
    if is_dataclass(value):
        return {field.name: _with_long_integers(getattr(value, field.name)) for field in fields(value)}
    return orjson.Fragment(str(value)) if type(value) is int else value


def encode_compactly(value: Any) -> bytes:
    """For bytes that are kept: `encode` takes at least 4 KB for any value."""
    return data if len(data := encode(value)) > SLICE_BYTES else memoryview(data).tobytes()


def dumps(value: Any) -> str:
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        return encode(value).decode()


def _brackets(text: bytes) -> int:
    """In slices, between which a thread can hand over the interpreter."""
    slices = (text[start : start + SLICE_BYTES] for start in range(0, len(text), SLICE_BYTES))
    return sum(part.count(b"{") + part.count(b"[") for part in slices)


def parse_object(text: bytes, *, from_agent: bool = False) -> dict[str, Any]:
    """An agent in JavaScript can cut an emoji in two, and cannot put that right, so the half becomes U+FFFD."""
    if len(text) > MAX_CONTAINERS and _brackets(text) > MAX_CONTAINERS:
        raise BrokerError(
            413, "too_many_values", f"The body has over {MAX_CONTAINERS:,} brackets. Send less at a time."
        )
    try:
        value = loads(text.removeprefix(BOM_UTF8))
    except (ValueError, RecursionError) as error:
        if from_agent:
            return parse_object(_ESCAPE.sub(lambda escape: escape["whole"] or rb"\ufffd", text))
        raise BrokerError(422, "invalid_json", f"The body is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise BrokerError(422, "invalid_json", "The body must be a JSON object.")
    return value
