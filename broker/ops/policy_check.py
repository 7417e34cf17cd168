"""The policy's warnings, judged against the tools that this installation has."""

from functools import cache

from broker.config import Config
from broker.policy import Policy, check
from broker.tools.catalogue import Catalogue


def warnings(policy: Policy, config: Config) -> list[str]:
    names = _tool_names()
    if config.screen:
        from broker.tools.screen import NAMES

        names |= set(NAMES)
    return check.warnings(policy, config, names)


@cache
def _tool_names() -> frozenset[str]:
    return frozenset({*Catalogue().tools, "load_skill"})
