"""JSON in and out, with refusals in the broker's own terms."""

from typing import Any

import orjson

from broker.errors import BrokerError


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        detail = f"This cannot be written as JSON ({error}). Keep nesting under 250 levels and text valid Unicode."
        raise BrokerError(422, "invalid_json", detail) from error


def dumps(value: Any) -> str:
    return encode(value).decode()


def parse_object(text: bytes | str) -> dict[str, Any]:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise BrokerError(422, "invalid_json", f"The body is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise BrokerError(422, "invalid_json", "The body must be a JSON object.")
    return value
