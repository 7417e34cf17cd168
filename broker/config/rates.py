"""`rate_limits:`."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from broker.config.base import Section


class RateLimitConfig(Section):
    subject: str = Field(alias="for", min_length=1)
    """A principal, a role or `*`."""
    each: Literal["principal", "team"] | None = None
    """Default: all whom it covers share one allowance."""
    requests_per_minute: int | None = Field(default=None, gt=0, le=10**7)
    """Every request with a key or an OIDC token, direct model calls included."""
    tasks_per_minute: int | None = Field(default=None, gt=0, le=10**7)
    concurrent_tasks: int | None = Field(default=None, gt=0, le=10**7)
    """Tasks that are queued or running."""

    @field_validator("subject")
    @classmethod
    def _can_cover_something(cls, subject: str) -> str:
        if subject.startswith("label:") or ("*" in subject and subject != "*"):
            raise ValueError("name one principal or role, or write * alone, with `each` for an allowance apiece")
        return subject

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.requests_per_minute or self.tasks_per_minute or self.concurrent_tasks):
            raise ValueError("give requests_per_minute, tasks_per_minute or concurrent_tasks.")
        return self
