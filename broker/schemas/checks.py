from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from broker.schemas import Incoming, JsonObject, Outgoing

MAX_CHECKS = 20
MAX_REPAIRS = 5
KINDS = ("command", "file_exists", "unchanged", "contains", "json_schema", "rubric")

Mode = Literal["agent", "read_only", "ask"]
Pattern = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class Check(Incoming):
    """Has exactly one of the six kinds."""

    command: str | None = Field(default=None, min_length=1, max_length=20_000)
    """Passes if it exits with 0, in a fresh sandbox on a copy of the workspace."""
    files: dict[str, str] = Field(default_factory=dict, max_length=200)
    """Laid over that copy. The agent never sees them."""
    timeout_s: float = Field(default=300, gt=0, le=3600)
    file_exists: Pattern | None = None
    unchanged: list[Pattern] | None = Field(default=None, min_length=1, max_length=100)
    """Files, folders or globs in which nothing may be added, changed or deleted."""
    contains: str | None = Field(default=None, min_length=1, max_length=10_000)
    """Text that the output must have."""
    json_schema: JsonObject | None = None
    """The output must be JSON that fits it, and is returned parsed too."""
    rubric: str | None = Field(default=None, min_length=1, max_length=20_000)
    """A model judges the output by it, at the task's cost."""

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @property
    def is_on_workspace(self) -> bool:
        """It looks at the files, and not at the answer."""
        return self.kind in ("command", "file_exists", "unchanged")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise ValueError(f"a check has exactly one of {', '.join(KINDS)}")
        if self.files and not self.command:
            raise ValueError("`files` goes with `command`")
        return self


class CheckResult(Outgoing):
    kind: str
    passed: bool
    detail: str = ""
    output: str = ""
    """The end of what a command that passed has printed. A failed one has it in `detail`."""
    model_judged: bool = False
    needs_ignored: bool = False
    """It passes only with new files that `.gitignore` names, so the patch has those too."""


class ToolLists(Incoming):
    """Names with `*` as a wildcard, `category:NAME` or `effect:NAME`. They narrow what policy allows."""

    allow: list[Pattern] = Field(default=["*"], max_length=200)
    deny: list[Pattern] = Field(default_factory=list, max_length=200)
