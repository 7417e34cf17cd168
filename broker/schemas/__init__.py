"""What crosses the API, as pydantic models. It imports nothing of the server, so that a client can use it."""

import ast
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetJsonSchemaHandler, StringConstraints

Item = TypeVar("Item")
T = TypeVar("T")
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


class Described(BaseModel):
    """Its JSON Schema describes a field by the docstring under it. Pydantic's own option would slow every start."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        texts = {name: text for base in reversed(cls.__mro__) for name, text in _docstrings(base).items()}
        for name, field in cls.model_fields.items():
            if name in texts and (described := properties.get(field.alias or name)) is not None:
                described.setdefault("description", texts[name])
        return schema


@cache
def _docstrings(model: type) -> dict[str, str]:
    found = {}
    # A model that is made at run time, such as `Page[TaskView]`, has no source.
    source = _classes(model.__module__).get(model.__name__) if issubclass(model, Described) else None
    for pair in pairwise(source.body if source else ()):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found


@cache
def _classes(module: str) -> dict[str, ast.ClassDef]:
    statements = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in statements if isinstance(node, ast.ClassDef)}


class Incoming(Described):
    """An unknown field is an error, so that a misspelt limit is never dropped."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class Outgoing(Described):
    model_config = ConfigDict(defer_build=True)


class PageQuery(Incoming):
    cursor: ShortText | None = None
    limit: int = Field(default=100, ge=1, le=1000)


class NumberedPageQuery(Incoming):
    cursor: int = Field(default=0, ge=0, le=2**62)
    limit: int = Field(default=100, ge=1, le=1000)


class Page(Outgoing, Generic[Item]):
    items: list[Item]
    next: str | None = Field(default=None, description="The `cursor` for the next page, or null on the last.")


def page_of(rows: Sequence[T], limit: int, view: Callable[[T], Item], cursor: Callable[[Item], object]) -> Page[Item]:
    """Ask for one row more than the limit, which shows whether there is a next page."""
    items = [view(row) for row in rows[:limit]]
    return Page(items=items, next=str(cursor(items[-1])) if len(rows) > limit else None)


class Problem(Outgoing):
    """RFC 9457."""

    title: str
    status: int
    code: str
    detail: str
