"""`notifications:`."""

import re
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from broker.config.base import Secret, Section

Topic = Literal["approval.requested", "budget.threshold", "executor.unhealthy", "executor.recovered", "reload.failed"]


class TargetConfig(Section):
    url: Secret
    """A secret, since whoever knows a chat tool's address can post to it."""
    format: Literal["webhook", "slack"] = "webhook"
    secret: Secret | None = None
    topics: list[Topic] = Field(default=list(get_args(Topic)), min_length=1)
    teams: list[Annotated[str, AfterValidator(lambda team: team.removeprefix("team:"))]] | None = None
    """Only approvals of these teams' tasks."""
    budget_percents: list[Annotated[int, Field(gt=0, le=100)]] = Field(default=[50, 80, 95], min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch(r"https?://[^\s/]+\S*", self.url.get_secret_value()):
            raise ValueError("url must be a whole http:// or https:// address.")
        if self.format == "webhook" or self.secret:
            secret = self.secret.get_secret_value() if self.secret else ""
            if not re.fullmatch(r"(whsec_)?([A-Za-z0-9+/]{4}){8,}([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?", secret):
                raise ValueError("secret signs each message. Make one with: echo whsec_$(openssl rand -base64 32)")
        return self
