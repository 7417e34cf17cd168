"""The tools that the broker can run."""

from broker.executor import ToolSpec
from broker.sandbox import bubblewrap
from broker.scope import Scope
from broker.tools.files import edit_file, read_file, search_files, write_file
from broker.tools.shell import shell
from broker.tools.tool import Tool


class Catalogue:
    def __init__(self) -> None:
        tools = [read_file, write_file, edit_file, search_files]
        if not bubblewrap.problem():
            tools.append(shell)
        self.tools: dict[str, Tool] = {tool.spec.name: tool for tool in tools}

    async def offered(self, scope: Scope) -> list[ToolSpec]:
        could_allow = scope.live.policy.could_allow
        return [tool.spec for name, tool in self.tools.items() if could_allow(scope.actor, "call", f"tool/{name}")]
