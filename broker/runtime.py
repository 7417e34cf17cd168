"""The config, policy, models and executors in force."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field

from broker.config import Config, watch
from broker.ledger.budgets import Budgets
from broker.policy import Policy
from broker.providers.deployments import Models
from broker.schemas.playbooks import PlaybookView

if TYPE_CHECKING:
    from broker.routing.executors import Executor
    from broker.tools.skills import Skill


@dataclass(frozen=True, slots=True)
class Runtime:
    """One checked reading of all the files. It never changes, so work that holds one sees no half of a reload."""

    path: Path
    files: watch.Snapshot
    loaded_ms: int
    config: Config
    policy: Policy
    budgets: Budgets
    models: Models
    executors: Mapping[str, "Executor"]
    playbooks: Mapping[str, PlaybookView]
    skills: Mapping[str, "Skill"]


class RuntimeRef(Struct):
    """Points to the runtime in force. Whatever outlives a request holds this, and reads `current` when it acts."""

    current: Runtime
    reload_error: str | None = None
    """Why the files, as they are now, are not in force."""
    pauses: dict[str, str] = field(default_factory=dict)
    """The reason for each subject that is paused. It is changed in place, so that calls under way see it too."""
