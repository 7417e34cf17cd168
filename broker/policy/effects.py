"""A tool's `tool.effect`, from its name and the config alone."""

from collections.abc import Mapping

from broker.config.tools import ConnectorConfig
from broker.executor import Effect
from broker.policy.patterns import matches

READING_TOOLS = frozenset(
    ("read_file", "search_files", "fetch", "recall", "write_todos", "ask_user", "load_skill", "screen_look")
)


def of_tool(name: str, connectors: Mapping[str, ConnectorConfig]) -> Effect:
    for connector, config in connectors.items():
        if name.startswith(f"{connector}."):
            return of_connectors_tool(name.removeprefix(f"{connector}."), config)
    return "reads" if name in READING_TOOLS else "changes"


def of_connectors_tool(name: str, config: ConnectorConfig) -> Effect:
    """Takes the connector's own name for the tool."""
    if any(matches(pattern, name) for pattern in config.irreversible):
        return "irreversible"
    return "reads" if any(matches(pattern, name) for pattern in config.reads) else "changes"
