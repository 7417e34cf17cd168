"""`forges:`, `triggers:` and `slack:`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from broker.config.base import Name, Secret, Section
from broker.schemas.tasks import TaskRequest

SLACK = "slack"
"""Its name among hooks and linked accounts."""


class ForgeTrigger(Section):
    """What a label or a mention starts."""

    label: str | None = Field(default=None, min_length=1)
    mention: bool = False
    repos: list[str] = Field(default=["*"], min_length=1)
    """`OWNER/NAME`, with `*` as a wildcard."""
    task: TaskRequest = TaskRequest()

    @model_validator(mode="after")
    def _has_a_cause(self) -> Self:
        if not (self.label or self.mention):
            raise ValueError("give a `label`, or `mention: true`")
        if self.task.follows or self.task.files or self.task.on_behalf_of:
            raise ValueError("task: the event says who asks and with which files. Leave those out")
        return self


class ForgeConfig(Section):
    type: Literal["github", "gitea", "forgejo"]
    url: str = Field(default="https://github.com", pattern="^https?://[^/@]+[^?#]*$")
    token: Secret | None = None
    app_id: str | int | None = None
    private_key: Secret | None = None
    """Of a GitHub App, in PEM."""
    webhook_secret: Secret | None = Field(default=None, min_length=16)
    subjects: list[str] = Field(alias="for", min_length=1)
    """The principals and roles whose tasks may use its credential, or `*`."""
    mention: str = Field(default="@broker", pattern=r"^[@/][\w-]+$")
    triggers: list[ForgeTrigger] = Field(default_factory=list)
    max_follow_ups: int = Field(default=5, ge=0)
    """For one pull request, from reviews and failed CI runs."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        is_app = self.type == "github" and self.app_id is not None and self.private_key is not None
        if is_app == (self.token is not None):
            raise ValueError("give a `token` or, for GitHub, `app_id` and `private_key`")
        if self.type != "github" and "url" not in self.model_fields_set:
            raise ValueError("give the forge's `url`")
        if self.triggers and not self.webhook_secret:
            raise ValueError("`triggers` need a `webhook_secret`, which the forge signs its events with")
        return self

    def repo_of(self, url: str) -> str | None:
        """`OWNER/NAME`, in lower case as both forges ignore case, if this is one of its repositories."""
        base, url = f"{self.url.rstrip('/')}/".lower(), url.lower()
        repo = url.removeprefix(base).rstrip("/").removesuffix(".git")
        return repo if url.startswith(base) and repo.count("/") == 1 and "%" not in repo else None


class TriggerConfig(Section):
    """Any signed webhook, as a task."""

    secret: Secret = Field(min_length=16)
    signature_header: str | None = None
    """The header that has the body's HMAC-SHA256. Default: the headers of Standard Webhooks."""
    when: str = "true"
    """CEL, in which `event` is the body."""
    principal: str
    task: TaskRequest
    input: str | None = None
    """CEL, for the task's `input`."""
    fields: dict[Name, str] = Field(default_factory=dict)
    """CEL, for each of its fields."""


class SlackConfig(Section):
    bot_token: Secret
    signing_secret: Secret
    mention: str = "@broker"
    """The app's name, as people type it."""
    task: TaskRequest = TaskRequest()
    """What a mention starts, with the message as its input."""
    approvals_channel: str | None = None
    """The id of a channel that is shown every approval, with its arguments and buttons."""
    api_url: str = Field(default="https://slack.com/api", pattern="^https?://.*[^/]$")
