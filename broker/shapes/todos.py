from typing import Literal

from pydantic import Field

from broker.shapes import Incoming

MAX_TODOS = 100


class Todo(Incoming):
    text: str = Field(min_length=1, max_length=500)
    status: Literal["open", "doing", "done"] = "open"


class Todos(Incoming):
    todos: list[Todo] = Field(max_length=MAX_TODOS)
