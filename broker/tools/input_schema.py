"""A connector's JSON Schema for a tool's arguments, made fit to check calls against and to show to any model.

A provider refuses a whole request for one schema that it dislikes, so one odd tool would fail every task.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from broker.executor import Json
from broker.util.json_schema import misfit, schema_fault
from broker.util.jsontext import dumps, loads

MAX_SCHEMA_CHARS = 100_000
MAX_PARTS = 1000

# The keywords that hold schemas: one, a list, or some by name.
_ONE = {
    *("items", "contains", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
}
_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_REFUSED_AT_TOP = {"$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const"}
# zod writes a repeated schema as a reference to its first use, wherever that is.
_INTO_A_CHOICE = re.compile(r'"\$ref":"#/(?=(all|any|one)Of/)')
# Anthropic takes no other name for an argument.
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class InputSchema:
    """One tool's schema. Making it takes milliseconds, and raises `ValueError` if the schema cannot be used."""

    def __init__(self, listed: Any) -> None:
        if not isinstance(listed, dict) or listed.get("type", "object") != "object":
            raise ValueError("its schema does not describe an object")
        try:
            if len(dumps(listed)) > MAX_SCHEMA_CHARS:
                raise ValueError(f"its schema has over {MAX_SCHEMA_CHARS:,} characters")
            references: list[str] = []
            self._whole: Json = _portable(listed, references)
            if fault := schema_fault(self._whole):
                raise ValueError(f"its schema is not valid: {fault}")
            for reference in references:
                self._resolve(reference)
            self._parts_left = MAX_PARTS
            parts = list(self._parts(self._whole, always=True))
        except (RecursionError, TypeError):
            raise ValueError("its schema is nested too deeply, or is defined by itself") from None
        always = [part for part, applies_always in parts if applies_always]
        self.defaults: Json = {
            name: schema["default"]
            for part in always
            for name, schema in part.get("properties", {}).items()
            if isinstance(schema, dict) and schema.get("default") is not None
        }
        self.shown = _flattened(self._whole, [part for part, _ in parts], always)
        """It may allow more than `misfit` does."""

    def misfit(self, args: Json) -> str:
        try:
            return misfit(self._whole, args)
        except RecursionError:
            return "in their nesting, which is too deep to check"

    def _resolve(self, reference: str) -> Any:
        from referencing import Registry
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import DRAFT202012

        resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(self._whole))
        try:
            found = resolver.lookup(reference).contents
        except Unresolvable:
            found = None
        if not isinstance(found, dict | bool):
            raise ValueError(f"its schema refers to {unquote(reference)[:200]}, which it does not hold")
        return found

    def _parts(self, schema: Any, *, always: bool) -> Iterator[tuple[Json, bool]]:
        """The schemas that describe the arguments as a whole, and whether each holds for every call."""
        self._parts_left -= 1
        if self._parts_left < 0:
            raise ValueError(f"its schema is made of over {MAX_PARTS:,} parts")
        if isinstance(schema, dict):
            yield schema, always
            if "$ref" in schema:
                yield from self._parts(self._resolve(schema["$ref"]), always=always)
            for keyword in ("allOf", "anyOf", "oneOf"):
                for part in schema.get(keyword, ()):
                    yield from self._parts(part, always=always and keyword == "allOf")


def _portable(listed: Any, references: list[str]) -> Any:
    """In draft 2020-12, and without the patterns that only JavaScript reads. The server checks those itself."""
    if not isinstance(listed, dict):
        return listed
    # Servers written in Go give null for what is not set.
    schema = {key: value for key, value in listed.items() if value is not None or key in ("default", "const")}
    _update_draft(schema)
    if isinstance(pattern := schema.get("pattern"), str) and not _compiles(pattern):
        _describe(schema, f"It must match {schema.pop('pattern')}")
    if isinstance(keyed := schema.get("patternProperties"), dict) and not all(map(_compiles, keyed)):
        _describe(schema, f"By the pattern of its name, a property fits {dumps(schema.pop('patternProperties'))}")
        schema.pop("additionalProperties", None)
        schema.pop("unevaluatedProperties", None)
    # OpenAI refuses an array that does not say what it holds.
    if "array" in (kinds if isinstance(kinds := schema.get("type"), list) else [kinds]):
        schema.setdefault("items", {})
    for key, value in schema.items():
        if key in _ONE:
            schema[key] = _portable(value, references)
        elif key in _LIST and isinstance(value, list):
            schema[key] = [_portable(part, references) for part in value]
        elif key in _BY_NAME and isinstance(value, dict):
            schema[key] = {name: _portable(part, references) for name, part in value.items()}
        elif key in ("$ref", "$dynamicRef"):
            references.append(value)
    return schema


def _update_draft(schema: Json) -> None:
    schema.pop("$schema", None)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", {})
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _compiles(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def _describe(schema: Json, sentence: str) -> None:
    schema["description"] = f"{schema.get('description', '')} {sentence}".strip()


def _flattened(whole: Json, parts: list[Json], always: list[Json]) -> Json:
    """One plain object with the arguments of all the parts, since providers refuse a choice at the top."""
    forms: dict[str, list[Any]] = {}
    for part in parts:
        for name, form in part.get("properties", {}).items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
    properties = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in forms.items()}
    required = list(dict.fromkeys(name for part in always for name in part.get("required", ())))
    shown = {key: value for key, value in whole.items() if key not in _REFUSED_AT_TOP and key != "required"}
    if choices := [part["required"] for part in parts if part.get("required") and part not in always]:
        _describe(shown, f"Give one of these sets of arguments: {dumps(choices)}.")
    if odd := {name: properties.pop(name) for name in forms if not _ARGUMENT_NAME.fullmatch(name)}:
        _describe(shown, f"It also takes {dumps(odd)}, and needs {dumps(required)}.")
        shown.pop("additionalProperties", None)
        required = [name for name in required if name not in odd]
    shown |= {"type": "object", "properties": properties} | ({"required": required} if required else {})
    if _INTO_A_CHOICE.search(dumps(shown)):
        choices_kept = {key: whole[key] for key in ("allOf", "anyOf", "oneOf") if key in whole}
        shown["$defs"] = shown.get("$defs", {}) | {"_top": choices_kept}
        shown = loads(_INTO_A_CHOICE.sub('"$ref":"#/$defs/_top/', dumps(shown)))
    return shown
