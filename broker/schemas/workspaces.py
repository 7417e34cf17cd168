import base64
from contextlib import suppress
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, StringConstraints, WithJsonSchema, field_validator, model_validator

from broker.schemas import Incoming, Name, Outgoing

MAX_PATTERNS = 100
Pattern = Annotated[str, StringConstraints(min_length=1, max_length=256)]
GitRef = Annotated[str, StringConstraints(pattern=r"^\w[\w./@+-]*$", max_length=256)]
_BINARY = {"type": "object", "properties": {"base64": {"type": "string"}}, "required": ["base64"]}


def as_given(content: bytes) -> str | dict[str, str]:
    """Text stays text, which an approver can read and which is looked over for secrets."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in content:
            return content.decode()
    return {"base64": base64.b64encode(content).decode()}


def _checked_file(given: object) -> object:
    match given:
        case str():
            return given
        case bytes():
            return as_given(given)
        case {"base64": str(text), **others} if not others:
            with suppress(ValueError):
                base64.b64decode("".join(text.split()), validate=True)
                return given
    raise ValueError('give a text, or {"base64": …} with the whole file in standard base64')


GivenFile = Annotated[
    str | dict[str, str],
    BeforeValidator(_checked_file),
    WithJsonSchema({"anyOf": [{"type": "string"}, _BINARY | {"additionalProperties": False}]}),
]
"""An entry of a request's `files`."""


def content_of(given: GivenFile) -> bytes:
    return given.encode() if isinstance(given, str) else base64.b64decode(given["base64"])


class WorkspaceRequest(Incoming):
    git: str | None = Field(default=None, max_length=2000)
    """The http(s) URL of a repository, which the broker clones."""
    ref: GitRef | None = None
    """A branch, tag or full commit id. Default: the repository's HEAD."""
    archive: str | None = Field(default=None, min_length=1)
    """A zip or tar file (plain, gzip, bzip2 or xz), in base64."""
    environment: Name | None = None
    """One of the config's `environments`."""
    read_only: list[Pattern] = Field(default_factory=list, max_length=MAX_PATTERNS)
    """Files, folders or globs that the agent cannot change."""
    hidden: list[Pattern] = Field(default_factory=list, max_length=MAX_PATTERNS)
    """Files, folders or globs that the agent cannot see."""

    @field_validator("git")
    @classmethod
    def _plain_url(cls, text: str | None) -> str | None:
        if text is not None:
            url = urlsplit(text)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("give an http(s) URL, or send a local repository as `archive`")
            if "@" in url.netloc:
                raise ValueError("leave credentials out of the URL: they belong in the config's `git_credentials`")
            # Credentials are chosen by prefix, so the path must mean what it says.
            if not text.isprintable() or any(odd in text.lower() for odd in ("/..", "%2e", "%2f", "%5c", *"\\?#; ")):
                raise ValueError("give the repository's plain URL, with no query and no `..`")
        return text

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.git and self.archive:
            raise ValueError("give `git` or `archive`, not both")
        if self.ref and not self.git:
            raise ValueError("`ref` needs `git`")
        return self


class PatchQuery(Incoming):
    since: Literal["task", "thread"] = "task"
    """`thread` gives all changes since the first task that this one follows."""
    ignored: bool = False
    """Also take in new files that the starting `.gitignore` files name."""
    as_checked_out: bool = False
    """For a clone: compare the files that git converts as the agent saw them. That is for reading, not `git apply`."""


class ChangeView(Outgoing):
    path: str
    change: Literal["added", "changed", "deleted"]
