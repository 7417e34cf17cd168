"""`data_classes:`, the classes that a request takes on by what it has in it."""

import re
from typing import Literal, Self

from pydantic import field_validator, model_validator

from broker.config.base import Section

Detector = Literal["card", "iban", "us_ssn", "credentials"]


class DataClassConfig(Section):
    detect: tuple[Detector, ...] = ()
    patterns: tuple[str, ...] = ()
    """Regular expressions, in Python's syntax."""

    @field_validator("patterns")
    @classmethod
    def _compile(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for number, pattern in enumerate(patterns, 1):
            try:
                if re.search(pattern, ""):
                    raise ValueError(f"pattern {number} matches an empty text, and so every request")
            except re.error as error:
                raise ValueError(f"pattern {number} is not a regular expression ({error})") from None
        return patterns

    @model_validator(mode="after")
    def _finds_something(self) -> Self:
        if not (self.detect or self.patterns):
            raise ValueError("give `detect` or `patterns`. A class that is only declared needs no entry")
        return self
