from typing import Self

from pydantic import BaseModel, Field, model_validator

from broker.shapes import Incoming


class ErasureRequest(Incoming):
    task: str | None = Field(default=None, pattern=r"^\w{1,100}$")
    labels: dict[str, str] = Field(default_factory=dict)
    """A task must have them all."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.task) == bool(self.labels):
            raise ValueError("give either `task` or `labels`")
        return self


class ErasureView(BaseModel):
    erased: list[str]
    unfinished: list[str]
    """These match too. Cancel them or let them end, then ask again."""
