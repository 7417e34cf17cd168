"""What the dialects share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from broker.executor import Api, Json
from broker.testing.errors import on_the_wire, require
from broker.testing.script import Asked, Served
from broker.testing.vendors import Vendor
from broker.util.jsontext import dumps

COMBINATORS = ("anyOf", "oneOf", "allOf")
THOUGHT_SIGNATURE = "c2NyaXB0ZWQgdGhvdWdodA=="
OPENAI_REASONING_MODEL = re.compile(r"o\d|gpt-[5-9]")
UNSIGNED_GEMINI_MODEL = re.compile(r"gemini-[12]\.")


class Dialect(Protocol):
    """One wire format, as a provider serves it."""

    api: Api

    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked: ...

    def check(self, asked: Asked, vendor: Vendor) -> None:
        """Raises `Refused` for a request that the vendor would not take."""

    def prompt(self, body: Json) -> tuple[list[Json], list[int] | None]:
        """The input's blocks in the order in which they are cached, and which have markers, if the format has any."""

    def reply(self, served: Served) -> Json: ...

    def stream(self, served: Served) -> Iterator[str]:
        """Whole server-sent events."""


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text") or "" for part in content or ())


def parts_of(content: Any) -> list[Json]:
    return content if isinstance(content, list) else []


def named_event(type: str, **data: Any) -> str:
    return f"event: {type}\ndata: {dumps({'type': type, **data})}\n\n"


def calls_as_text(served: Served) -> list[tuple[str, str]]:
    """Each call's name and arguments. The output cap falls in the middle of the last."""
    calls = [(tool, args if isinstance(args, str) else dumps(args)) for tool, args in served.turn.tool_calls]
    if calls and served.cut_off:
        tool, arguments = calls.pop()
        calls.append((tool, arguments[: len(arguments) // 2]))
    return calls


def late_error(served: Served) -> Json:
    """The body of the failure that comes inside this reply's 200, or nothing."""
    failure = served.turn.failure
    return on_the_wire(failure, served.vendor, served.asked.api).body if failure else {}


def subschemas(schema: Any) -> Iterator[Json]:
    """The schema and all that are nested in it."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("items", "prefixItems", "additionalProperties", *COMBINATORS):
            yield from subschemas(schema.get(keyword))
        for keyword in ("properties", "$defs", "definitions"):
            yield from subschemas(list(schema.get(keyword, {}).values()))


def check_openai_functions(functions: Sequence[Json], vendor: Vendor, max_name_chars: int) -> None:
    for function in functions:
        name, schema = function["name"], function.get("parameters")
        require(
            re.fullmatch(rf"[a-zA-Z0-9_-]{{1,{max_name_chars}}}", name),
            f"Invalid function name {name!r}: expected a string that matches the pattern '^[a-zA-Z0-9_-]+$'.",
        )
        if not schema or "loose_schemas" in vendor.quirks:
            continue
        invalid = f"Invalid schema for function {name!r}:"
        require(
            schema.get("type") == "object" and not schema.keys() & {*COMBINATORS, "enum", "not"},
            f"{invalid} schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top "
            "level.",
        )
        require("properties" in schema, f"{invalid} In context=(), object schema missing properties.")
        for inner in subschemas(schema):
            has_items = inner.keys() & {"items", "prefixItems"}
            require(inner.get("type") != "array" or has_items, f"{invalid} array schema missing items.")
            if "no_schema_refs" in vendor.quirks:
                require(not inner.keys() & {"$ref", "$defs"}, 'Invalid JSON payload received. Unknown name "$ref".')
