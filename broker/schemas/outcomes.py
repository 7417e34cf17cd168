from datetime import date
from typing import Literal

from pydantic import ConfigDict, Field

from broker.schemas import Incoming, Name, Outgoing, ShortText, UsdText


class Feedback(Incoming):
    accepted: bool
    label: Name | None = None
    """What kind of failure it was, such as `wrong_answer`."""
    comment: str = Field(default="", max_length=4000)


class FeedbackView(Outgoing):
    accepted: bool
    label: str | None
    by: str


class RouteStep(Outgoing):
    executor: str
    verdict: Literal["chosen", "fallback", "passed_over"]
    reason: str


class RoutePreview(Outgoing):
    route: list[RouteStep]
    needs_approval: bool
    typical_cost_usd: UsdText | None
    """The chosen executor's mean cost for an attempt of this kind, this month and last, in tasks that you may see."""


class OutcomeQuery(Incoming):
    by: ShortText = "kind,executor"
    """Any of kind, executor, model and team, with commas between them."""
    start: date | None = Field(default=None, alias="from")
    end: date | None = Field(default=None, alias="to")
    """Days are in UTC, and this one is left out."""
    kind: Name | None = None


class OutcomeRow(Outgoing):
    """Also has a field for each dimension asked for. Cancelled attempts count only towards the costs."""

    model_config = ConfigDict(extra="allow")

    attempts: int
    verified: int
    unverified: int
    rejected: int
    success_rate: float | None
    """Verified and unverified successes, among all attempts."""
    cost_usd: UsdText
    estimated_usd: UsdText
    """The part of `cost_usd` that was estimated when the attempts ended."""
    failed_cost_usd: UsdText
    mean_cost_usd: UsdText | None
    cost_per_success_usd: UsdText | None
    """Failed attempts included."""
    cost_per_verified_usd: UsdText | None
    pull_requests: int
    merged: int
    closed: int
    """Without being merged."""
    cost_per_merged_usd: UsdText | None
    """All attempts at a pull request, the failed ones and follow-ups too, for each that was merged."""
    mean_duration_s: float | None
    feedback_accepted: int
    feedback_refused: int
    cheapest: bool = False
    """It has its kind's lowest cost per success, among rows with at least 5 attempts."""


class ExecutorView(Outgoing):
    name: str
    adapter: str
    model: str | None
    cost_usd: UsdText | None
    guarantees: dict[str, bool]
    health: Literal["healthy", "unknown", "failing", "unhealthy", "unavailable"]
    """`healthy` means that its latest attempt worked, and that nothing is known against it."""
    problem: str | None
    problem_seen_at: str | None = None
    last_worked_at: str | None = None
    running: int
    max_running: int | None
    failures: int = 0
    """How many of its latest attempts have failed in a row, on any node."""
    last_failed_at: str | None = None
    last_error: str | None = None
    """This and `last_failed_task_id` need `admin tasks`."""
    last_failed_task_id: str | None = None
