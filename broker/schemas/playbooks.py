from typing import Any, Literal

from pydantic import Field

from broker.schemas import Incoming, Name, Outgoing
from broker.schemas.checks import MAX_CHECKS, MAX_REPAIRS, Check, Mode, ToolLists
from broker.schemas.tasks import FieldValue, TaskLimits


class FieldSpec(Incoming):
    type: Literal["string", "text", "integer", "number", "boolean"] = "string"
    """A `string` is one line, and a `text` may have many."""
    description: str = ""
    required: bool = True
    default: FieldValue | None = None
    options: list[FieldValue] | None = Field(default=None, min_length=1)


class PlaybookSettings(Incoming):
    """A playbook's front matter."""

    description: str = ""
    fields: dict[Name, FieldSpec] = Field(default_factory=dict)
    tools: ToolLists | None = None
    mode: Mode = "agent"
    model: Name | None = None
    """Recommended: used where the executor can speak to it and policy allows it."""
    limits: TaskLimits = TaskLimits()
    checks: list[Check] = Field(default_factory=list, max_length=MAX_CHECKS)
    repairs: int | None = Field(default=None, ge=0, le=MAX_REPAIRS)
    next_steps: list[str] = Field(default_factory=list)


class PlaybookView(PlaybookSettings, Outgoing):
    kind: str
    version: str
    """A hash of the file's content, so that an edit cannot go unrecorded."""
    instructions: str
    fields_schema: dict[str, Any]
    """The fields, as JSON Schema."""
