"""What crosses the API, as pydantic models. It imports nothing of the server, so that a client can use it."""

from typing import Annotated, Any, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

Item = TypeVar("Item")
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
ShortText = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]*$", max_length=256)]
UsdText = Annotated[str, Field(description="US dollars, as an exact decimal", examples=["0.0125"])]

MAX_DEPTH = 64


def _shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        holders = (holder.values() if isinstance(holder, dict) else holder for holder in level)
        level = [item for items in holders for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
    return value


JsonObject = Annotated[dict[str, Any], AfterValidator(_shallow)]


class Incoming(BaseModel):
    """An unknown field is an error, so that a misspelt limit is never dropped."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)


class Outgoing(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)


class PageQuery(Incoming):
    cursor: ShortText | None = None
    limit: int = Field(default=100, ge=1, le=1000)


class NumberedPageQuery(Incoming):
    cursor: int = Field(default=0, ge=0, le=2**62)
    limit: int = Field(default=100, ge=1, le=1000)


class Page(Outgoing, Generic[Item]):
    # For each kind of page, pydantic would search every loaded module for the docstrings.
    model_config = ConfigDict(use_attribute_docstrings=False)

    items: list[Item]
    next: str | None = Field(default=None, description="The `cursor` for the next page, or null on the last.")


class Problem(Outgoing):
    """RFC 9457."""

    title: str
    status: int
    code: str
    detail: str
