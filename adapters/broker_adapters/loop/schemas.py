"""Writes out the references in a tool's JSON Schema, which some providers refuse and small models ignore."""

from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import msgspec

from broker.executor import Json

# Written out, a few references can make a schema of any size. Past these limits, one gives only its type.
MAX_SUBSCHEMAS = 2000
MAX_DEPTH = 40
_HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas"}
# A discriminator maps values to references.
_LEFT_OUT = ("$ref", "$defs", "definitions", "discriminator")


def without_references(schema: Json) -> Json:
    """It may allow more than the original, against which the gate checks each call. Do not change the result."""
    encoded = msgspec.json.encode(schema)
    return _written_out(encoded) if b'"$ref"' in encoded or b'"$defs"' in encoded else schema


@lru_cache(1024)
def _written_out(encoded: bytes) -> Json:
    root, room = msgspec.json.decode(encoded), MAX_SUBSCHEMAS

    def write(schema: Any, followed: tuple[str, ...], depth: int) -> Any:
        nonlocal room
        if isinstance(schema, list):
            return [write(item, followed, depth) for item in schema]
        if not isinstance(schema, dict):
            return schema
        room -= 1
        found = {keyword: value for keyword, value in schema.items() if keyword not in _LEFT_OUT}
        for keyword, value in found.items():
            if keyword in _HOLD_SCHEMAS:
                found[keyword] = write(value, followed, depth + 1)
            elif keyword in _HOLD_NAMED_SCHEMAS:
                found[keyword] = {name: write(inner, followed, depth + 1) for name, inner in value.items()}
        if (reference := schema.get("$ref")) is None:
            return found
        target = _target(root, reference)
        if reference in followed or room <= 0 or depth > MAX_DEPTH:
            return _outline(target) | found
        return write(target, (*followed, reference), depth + 1) | found

    return dict(write(root, ("#",), 0))


def _target(root: Json, reference: str) -> Json:
    found: Any = root if reference == "#" or reference.startswith("#/") else {}
    for step in unquote(reference).split("/")[1:]:
        children = {str(n): item for n, item in enumerate(found)} if isinstance(found, list) else found
        found = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
    return found if isinstance(found, dict) else {}


def _outline(schema: Json) -> Json:
    outline = {keyword: schema[keyword] for keyword in ("type", "description") if keyword in schema}
    # OpenAI refuses an array that does not say what it holds.
    return outline | ({"items": {}} if "items" in schema else {})
