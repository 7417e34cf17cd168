"""`screen:`."""

from typing import Annotated

from pydantic import Field, PositiveInt

from broker.config.base import Name, Section
from broker.config.workspaces import ImageName
from broker.executor import ConfigPath

Seconds = Annotated[float, Field(gt=0, le=86_400)]


class ScreenConfig(Section):
    width: int = Field(default=1280, ge=640, le=2560)
    height: int = Field(default=800, ge=480, le=1600)
    programs: dict[Name, Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    """The desktop programs that an agent may open, each with its command."""
    image: ImageName | None = None
    """The screen runs in a container of this image."""
    mounts: list[ConfigPath] = Field(default_factory=list)
    max_per_team: PositiveInt = 4
    """Screens that are open at once, on each node."""
    wait_s: Seconds = 900
    """How long a screen stays open for a person who has been asked to approve a call or to take control."""
    away_s: Seconds = 120
    """Control ends this long after the person's page was last heard from."""
    max_control_s: Seconds = 1800
    keep_s: float = Field(default=3600, ge=0, le=7 * 86_400)
    """How long the browser's sign-ins and tabs stay in memory while their task waits."""
