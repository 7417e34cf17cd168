"""An MCP agent's questions, as a wait for a person's message, and that message as the answers."""

import json
from collections.abc import Mapping

from broker.executor import Json, Parked

BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


def ask(question: Json, *, again: bool = False) -> Parked:
    schema = question.get("requestedSchema") or {}
    text = f"{question['message']} {question.get('url', '')}".strip()
    hint = {"hint": "The answer did not fit `schema`. For several fields, send a JSON object."} if again else {}
    return Parked("input", {"question": text, "schema": schema, **hint})


def answer(question: Json, text: str) -> Json | None:
    """None if the text does not fit the question's form."""
    schema = question.get("requestedSchema") or {}
    fields: Mapping[str, Json] = schema.get("properties", {})
    content = json_or_none(text)
    if not fields:
        return {"action": "decline" if BOOLEANS.get(text.strip().lower()) is False else "accept"}
    if len(fields) == 1 and not (isinstance(content, dict) and content.keys() == fields.keys()):
        [(name, field)] = fields.items()
        typed = {"string": text, "boolean": BOOLEANS.get(text.strip().lower())}
        content = {name: typed.get(field.get("type", "string"), content)}

    from jsonschema import Draft202012Validator
    from referencing import Registry

    # An empty registry keeps a `$ref` in the agent's schema from being fetched.
    fits = isinstance(content, dict) and Draft202012Validator(schema, registry=Registry()).is_valid(content)
    return {"action": "accept", "content": content} if fits else None


def json_or_none(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
