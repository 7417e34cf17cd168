"""A task's screen, and what a person does at it."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

Key = Annotated[str, Field(pattern=r"^[\w+=-]{1,40}$")]
Pixel = Annotated[int, Field(ge=0, lt=2**15)]
Direction = Literal["up", "down", "left", "right"]
Button = Literal["left", "middle", "right"]
MAX_TEXT_CHARS = 2000


class ScreenState(BaseModel):
    """As one person sees it."""

    is_open: bool = False
    controller: str | None = None
    is_yours: bool = False
    wanted_for: str | None = None
    control_refusal: str | None = None
    """Why they may not take control."""
    refusals: list[str] = Field(default_factory=list)
    """Why hosts could not be reached while they had it."""
    max_control_s: float = 0


class Pointer(BaseModel):
    do: Literal["move", "down", "up"]
    x: Pixel
    y: Pixel
    button: Button = "left"


class Scroll(BaseModel):
    do: Literal["scroll"]
    x: Pixel
    y: Pixel
    direction: Direction
    notches: int = Field(ge=1, le=50)


class Press(BaseModel):
    do: Literal["press"]
    key: Key


class Text(BaseModel):
    do: Literal["type", "open"]
    text: str = Field(min_length=1, max_length=MAX_TEXT_CHARS)


class ScreenInput(BaseModel):
    events: list[Annotated[Pointer | Scroll | Press | Text, Field(discriminator="do")]] = Field(max_length=100)
