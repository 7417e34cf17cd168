"""The config and policy in force."""

from broker.config import Config
from broker.ledger.budgets import Budgets
from broker.policy import Policy
from broker.util import clock


class Live:
    """Read its attributes at the moment of use, since a reload replaces them."""

    def __init__(self, config: Config, policy: Policy) -> None:
        self.replace(config, policy)

    def replace(self, config: Config, policy: Policy) -> None:
        self.config = config
        self.policy = policy
        self.budgets = Budgets(config.budgets)
        self.loaded_ms = clock.now_ms()
        self.reload_error: str | None = None
        """Why the files, as they are now, are not in force."""
