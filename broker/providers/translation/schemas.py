"""JSON schemas, as each vendor takes them."""

from collections.abc import Callable
from typing import Any

from broker.executor import Json
from broker.providers.translation.neutral import Prompt

COMBINATORS = ("anyOf", "oneOf", "allOf")
_NESTED = frozenset({"items", "prefixItems", "additionalProperties", "not", *COMBINATORS})
_BY_NAME = frozenset({"properties", "$defs", "definitions"})
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


def rewritten(schema: Any, change: Callable[[Json], None]) -> Any:
    """A copy, in which `change` has been given the schema and each one inside it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword in _NESTED.intersection(schema):
        copy[keyword] = rewritten(schema[keyword], change)
    for keyword in _BY_NAME.intersection(schema):
        copy[keyword] = {name: rewritten(inner, change) for name, inner in (schema[keyword] or {}).items()}
    change(copy)
    return copy


def of_arguments(schema: Json, prompt: Prompt) -> Json:
    """OpenAI and Anthropic want a plain object at the top. The tool still checks what it is given."""
    properties = dict(schema.get("properties") or {})
    for keyword in COMBINATORS:
        for branch in schema.get(keyword, ()):
            properties = branch.get("properties", {}) | properties
            prompt.dropped.add(f"{keyword} at the top of a tool's schema")
    plain = {keyword: value for keyword, value in schema.items() if keyword not in COMBINATORS}
    return plain | {"type": "object", "properties": properties}


def for_openai(schema: Json) -> tuple[Json, bool]:
    """And whether its strict mode takes it, for which every object must be closed and require all that it has."""
    can_be_strict = True

    def change(inner: Json) -> None:
        nonlocal can_be_strict
        if inner.get("type") == "array" and "prefixItems" not in inner:
            inner.setdefault("items", {})
        elif inner.get("type") == "object":
            is_whole = set(inner.get("required") or ()) == set(inner.get("properties", ()))
            can_be_strict = can_be_strict and is_whole and inner.get("additionalProperties") is False

    return rewritten(schema, change), can_be_strict


def close(schema: Json) -> None:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)


def from_openapi(schema: Json) -> None:
    """Gemini's own dialect has types in capitals, `nullable`, and counts as strings."""
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = [kind.lower(), "null"] if schema.get("nullable") else kind.lower()
    for keyword in ("nullable", "propertyOrdering", "property_ordering"):
        schema.pop(keyword, None)
    schema.update({keyword: int(schema[keyword]) for keyword in _COUNTS if keyword in schema})
