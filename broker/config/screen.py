"""`screen:`."""

import re
from functools import cached_property
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from broker.config.base import Name, Section
from broker.config.workspaces import ImageName
from broker.executor import ConfigPath

Seconds = Annotated[float, Field(gt=0, le=86_400)]
PEM_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([^-]+)-----END CERTIFICATE-----")


class ScreenConfig(Section):
    width: int = Field(default=1280, ge=640, le=2560)
    height: int = Field(default=800, ge=480, le=1600)
    programs: dict[Name, Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    """The desktop programs that an agent may open, each with its command."""
    image: ImageName | None = None
    """The screen runs in a container of this image."""
    mounts: list[ConfigPath] = Field(default_factory=list)
    ca: ConfigPath | None = None
    """A PEM file of certificates that the browser trusts beside its own."""
    max_per_team: PositiveInt = 4
    """Screens that are open at once, on each node."""
    wait_s: Seconds = 900
    """How long a screen stays open for a person who has been asked to approve a call or to take control."""
    away_s: Seconds = 120
    """Control ends this long after the person's page was last heard from."""
    max_control_s: Seconds = 1800
    keep_s: float = Field(default=3600, ge=0, le=7 * 86_400)
    """How long the browser's sign-ins and tabs stay in memory while their task waits."""

    @cached_property
    def authorities(self) -> list[str]:
        """The certificates in `ca`, each in base64. A key in the same file is left out."""
        text = self.ca.read_text(errors="replace") if self.ca else ""
        return ["".join(body.split()) for body in PEM_CERTIFICATE.findall(text)]

    @model_validator(mode="after")
    def _check_ca(self) -> Self:
        try:
            if self.ca and not self.authorities:
                raise ValueError(f"{self.ca} has no certificate. Give `ca` a PEM file, with BEGIN CERTIFICATE in it.")
        except OSError as error:
            raise ValueError(f"{self.ca} cannot be read: {error.strerror}.") from None
        return self
