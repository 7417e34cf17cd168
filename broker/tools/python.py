"""Tools and hooks from installed packages."""

from functools import cache
from importlib.metadata import entry_points

from broker.errors import SetupError
from broker.executor import ToolSpec
from broker.plugins import Hook, PythonTool
from broker.tools.tool import Tool, checked, schema_of


@cache
def python_tools() -> list[Tool]:
    return [_as_tool(entry.name, entry.load()) for entry in entry_points(group="broker.tools")]


@cache
def hooks() -> list[Hook]:
    """In the order of their names."""
    found = {entry.name: entry.load() for entry in entry_points(group="broker.hooks")}
    for name, hook in found.items():
        if not isinstance(hook, Hook):
            raise SetupError(f"The entry point {name!r} in broker.hooks must be an instance of broker.plugins.Hook.")
    return [found[name] for name in sorted(found)]


def _as_tool(name: str, offered: object) -> Tool:
    if not isinstance(offered, PythonTool):
        raise SetupError(f"The entry point {name!r} in broker.tools must be a broker.plugins.PythonTool.")
    schema = schema_of(offered.arguments)
    return Tool(
        ToolSpec(name, offered.description, schema, offered.effect, offered.category, offered.polling),
        prepare=lambda context, args: checked(offered.arguments, args).model_dump(mode="json", by_alias=True),
        run=lambda context, args: offered.run(context.for_plugins, offered.arguments.model_validate(args)),
        idempotent=offered.idempotent,
        timeout_s=offered.timeout_s,
        data=offered.data,
    )
