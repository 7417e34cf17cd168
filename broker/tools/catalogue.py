"""The tools that the broker can run, and which of them a task may be shown."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from broker.config import Config
from broker.errors import SetupError
from broker.executor import ToolSpec
from broker.policy.patterns import matches
from broker.runtime import Runtime
from broker.sandbox import backends
from broker.scope import CallScope
from broker.store import Store
from broker.tools import files, memory, planning
from broker.tools.connectors import Connector
from broker.tools.fetch import fetch
from broker.tools.personal_connectors import PersonalConnector
from broker.tools.python import hooks, python_tools
from broker.tools.shell import shell
from broker.tools.skills import skill_tool
from broker.tools.tool import Tool

if TYPE_CHECKING:
    from broker.screen.screens import Screens

OWN_TOOLS = (
    *(files.read_file, files.write_file, files.edit_file, files.search_files, shell, fetch),
    *(planning.write_todos, planning.ask_user, planning.run_tasks, memory.remember, memory.recall),
)


class Catalogue:
    """The broker's own tools, those of installed packages, and the connections to MCP servers."""

    def __init__(self) -> None:
        self.hooks = hooks()
        self.tools: dict[str, Tool] = {}
        """All but those of connectors."""
        self.connectors: dict[str, Connector] = {}
        self.personal: dict[str, PersonalConnector] = {}
        self.screens: Screens | None = None
        """There once the config has had a `screen`."""
        self._screen_tools: list[str] = []
        self._closing: set[asyncio.Task[None]] = set()
        for tool in (*OWN_TOOLS, *python_tools()):
            if self.tools.setdefault(tool.spec.name, tool) is not tool:
                raise SetupError(f"Two tools are called {tool.spec.name!r}. Rename the entry point in broker.tools.")

    def configure(self, store: Store, runtime: Runtime) -> None:
        """Starts the connectors. On a reload, those that have not changed stay connected."""
        config = runtime.config
        self.tools["load_skill"] = skill_tool(runtime.skills)
        self._configure_screen(store, config)
        earlier, self.connectors = self.connectors, {}
        personal, self.personal = self.personal, {}
        for name, entry in config.connectors.items():
            if entry.oauth:
                is_same = name in personal and personal[name].serves(config)
                self.personal[name] = personal.pop(name) if is_same else PersonalConnector(name, config, store)
                continue
            is_same = name in earlier and earlier[name].config == entry
            self.connectors[name] = earlier.pop(name) if is_same else Connector(name, entry, config.folder)
            self.connectors[name].refresh()
        gone: list[Connector | PersonalConnector] = [*earlier.values(), *personal.values()]
        for connector in gone:
            self._closing.add(closing := asyncio.create_task(connector.close()))
            closing.add_done_callback(self._closing.discard)

    def _configure_screen(self, store: Store, config: Config) -> None:
        while self._screen_tools:
            del self.tools[self._screen_tools.pop()]
        if config.screen:
            from broker.screen.screens import Screens
            from broker.tools.screen import screen_tools

            self.screens = self.screens or Screens(store)
            added = {tool.spec.name: tool for tool in screen_tools(self.screens, config.screen)}
            # An installed package's tool keeps its name.
            self._screen_tools = [name for name, tool in added.items() if self.tools.setdefault(name, tool) is tool]

    async def close(self) -> None:
        if self.screens:
            self.screens.close()
        await asyncio.gather(*self._closing, *(connector.close() for connector in self.connectors.values()))
        await asyncio.gather(*(connector.close() for connector in self.personal.values()))

    async def find(self, name: str, scope: CallScope) -> Tool | None:
        if name in self.tools:
            return self.tools[name]
        for connector in self.connectors.values():
            if name.startswith(f"{connector.name}."):
                await connector.ready()
                if name in connector.tools:
                    return connector.tools[name]
        for personal in list(self.personal.values()):
            if name.startswith(f"{personal.name}.") and (tool := await personal.find(name, scope)):
                return tool
        return None

    async def offered(self, scope: CallScope) -> list[ToolSpec]:
        """Those that the task's own lists let through, and that policy could allow."""
        tools = dict(self.tools)
        if backends.problem(scope.runtime.config):
            del tools["shell"]
        if not (scope.runtime.skills or scope.has_own_skills):
            tools.pop("load_skill", None)
        for connector in list(self.connectors.values()):
            await connector.ready()
            tools |= connector.tools
        for personal in list(self.personal.values()):
            tools |= await personal.tools(scope)
        could_allow = scope.runtime.policy.could_allow
        if screen := scope.runtime.config.screen:
            if backends.problem(scope.runtime.config, screen.image):
                tools = {name: tool for name, tool in tools.items() if name not in self._screen_tools}
            elif not ("shell" in tools and could_allow(scope.actor, "call", "tool/shell")):
                tools.pop("screen_serve", None)
        return [
            tool.spec
            for name, tool in tools.items()
            if could_allow(scope.actor, "call", f"tool/{name}")
            and (is_listed(scope, tool.spec) if scope.task else not tool.needs_task)
        ]


def is_listed(scope: CallScope, spec: ToolSpec) -> bool:
    """Whether every allow and deny list of the task lets the tool through."""
    if not (scope.task and scope.task.spec.tool_lists):
        return True

    def named_in(patterns: Sequence[str]) -> bool:
        names = (spec.name, f"category:{spec.category}", f"effect:{spec.effect}")
        return any(matches(pattern, name) for pattern in patterns for name in names)

    # It runs any command, so a task that may not have the shell may not have this.
    if spec.name == "screen_serve" and not is_listed(scope, shell.spec):
        return False
    lists = scope.task.spec.tool_lists
    return all(named_in(entry["allow"]) and not named_in(entry["deny"]) for entry in lists)
