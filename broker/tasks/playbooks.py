"""Playbooks: `playbooks/KIND.md` beside the config, each the definition of one kind of task."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from broker.config import Config, require
from broker.config.markdown import read_markdown
from broker.errors import BrokerError, SetupError, describe, suggest
from broker.executor import Json
from broker.schemas import Name
from broker.schemas.playbooks import FieldSpec, PlaybookSettings, PlaybookView
from broker.schemas.tasks import FieldValue
from broker.tasks.checks import find_fault
from broker.util.jsontext import encode

_ONE_LINE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]{0,1000}")
_TYPES: dict[str, TypeAdapter[Any]] = {
    "string": TypeAdapter(str),
    "text": TypeAdapter(str),
    "integer": TypeAdapter(int),
    "number": TypeAdapter(FiniteFloat),
    "boolean": TypeAdapter(bool),
}


def load_playbooks(config: Config) -> dict[str, PlaybookView]:
    playbooks = {}
    for path in sorted((config.folder / "playbooks").glob("[!.]*.[mM][dD]")):
        head, instructions = read_markdown(path)
        try:
            kind, settings = TypeAdapter(Name).validate_python(path.stem), PlaybookSettings.model_validate(head)
            if settings.model:
                require("model", settings.model, config.models)
            for name, spec in settings.fields.items():
                _settle(name, spec)
            if fault := find_fault(settings.checks):
                raise ValueError(fault)
        except ValidationError as error:
            raise SetupError(f"{path}: {describe(error)}") from None
        except (ValueError, BrokerError) as error:
            raise SetupError(f"{path}: {error}") from None
        version = hashlib.sha256(encode([settings.model_dump(mode="json"), instructions])).hexdigest()[:12]
        playbooks[kind] = PlaybookView(
            **dict(settings), kind=kind, version=version, instructions=instructions, fields_schema=_schema(settings)
        )
    return playbooks


def filled_fields(playbook: PlaybookView, given: Mapping[str, FieldValue]) -> Json:
    """Checked, with their defaults. Text from a form or a command line becomes the field's type."""
    for name in given.keys() - playbook.fields.keys():
        detail = f"fields.{name}: {playbook.kind} has no such field. {suggest(name, playbook.fields)}"
        raise BrokerError(422, "invalid_field", detail)
    fields = {}
    for name, spec in playbook.fields.items():
        if (value := given.get(name, spec.default)) is not None:
            fields[name] = _typed(name, spec, value)
        elif spec.required:
            raise BrokerError(422, "invalid_field", f"fields.{name} is required. {spec.description}".strip())
    return fields


def _settle(name: str, spec: FieldSpec) -> None:
    """Gives the options and the default the field's type."""
    written = [*(spec.options or ()), spec.default]
    if spec.type in ("string", "text") and any(isinstance(value, float | bool) for value in written):
        raise ValueError(f"fields.{name} is text, so put its values in quotes, or give it another `type`.")
    options, spec.options = spec.options, None
    spec.options = options and [_typed(name, spec, option) for option in options]
    spec.default = None if spec.default is None else _typed(name, spec, spec.default)


def _typed(name: str, spec: FieldSpec, value: FieldValue) -> Any:
    try:
        typed = _TYPES[spec.type].validate_python(str(value) if spec.type in ("string", "text") else value)
    except ValidationError:
        raise BrokerError(422, "invalid_field", f"fields.{name} must be of type {spec.type}.") from None
    if spec.type == "string" and not _ONE_LINE.fullmatch(typed):
        raise BrokerError(422, "invalid_field", f"fields.{name} must be one line of up to 1,000 characters.")
    if spec.options and typed not in spec.options:
        raise BrokerError(422, "invalid_field", f"fields.{name} must be one of {', '.join(map(str, spec.options))}.")
    return typed


def _schema(settings: PlaybookSettings) -> Json:
    def described(spec: FieldSpec) -> Json:
        facts = {"description": spec.description or None, "enum": spec.options, "default": spec.default}
        return {"type": spec.type.replace("text", "string")} | {k: v for k, v in facts.items() if v is not None}

    return {
        "type": "object",
        "properties": {name: described(spec) for name, spec in settings.fields.items()},
        "required": [name for name, spec in settings.fields.items() if spec.required and spec.default is None],
        "additionalProperties": False,
    }
