"""Writes the tables of routes and commands that end docs/api/rest.md and cli.md."""

from pathlib import Path

from typer.main import get_command

from broker.api.rest import endpoints
from broker.cli import build

DOCS = Path(__file__).parents[2] / "docs" / "api"
MARK = "<!-- python -m tests.api.tables -->\n"


def routes():
    for e in sorted(endpoints(), key=lambda e: (not e.path.startswith("/v1/tasks"), e.path, e.method)):
        yield f"{e.method} {e.path.replace(':path', '')}", e.handler.__doc__


def commands(group=None, prefix="broker"):
    for name, command in sorted((group or get_command(build())).commands.items()):
        is_group = hasattr(command, "commands")
        if not command.hidden and (not is_group or command.invoke_without_command):
            yield f"{prefix} {name}", command.help
        if is_group:
            yield from commands(command, f"{prefix} {name}")


def pages():
    for name, heading, rows in (("rest.md", "Route", routes()), ("cli.md", "Command", commands())):
        table = "".join(f"| `{thing}` | {text.splitlines()[0]} |\n" for thing, text in rows)
        prose = (DOCS / name).read_text().partition(MARK)[0]
        yield DOCS / name, f"{prose}{MARK}\n| {heading} | |\n|---|---|\n{table}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
