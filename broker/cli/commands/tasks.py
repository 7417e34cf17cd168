"""`broker tasks`."""

from itertools import islice
from typing import Annotated

import typer

from broker.cli.commands.run import show_result
from broker.cli.options import AsJson
from broker.cli.output import print_json, print_table, print_text
from broker.cli.progress import describe_event
from broker.cli.remote import Remote

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="tasks")


@group.callback(invoke_without_command=True)
def list_tasks(
    context: typer.Context,
    status: str | None = None,
    team: str | None = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
    as_json: AsJson = False,
) -> None:
    """List the newest tasks, or look at one."""
    if context.invoked_subcommand is None:
        rows = list(islice(Remote().items("/v1/tasks", status=status, team=team, limit=min(limit, 1000)), limit))
        print_table(rows, ("id", "status", "executor", "cost_usd", "title"), as_json=as_json)


@group.command()
def show(task_id: str, as_json: AsJson = False) -> None:
    """Show a task's result."""
    show_result(Remote().get(f"/v1/tasks/{task_id}"), as_json)


@group.command()
def events(task_id: str, as_json: AsJson = False) -> None:
    """Show what has happened in a task."""
    found = list(Remote().items(f"/v1/tasks/{task_id}/events"))
    if as_json:
        print_json(found)
    else:
        print_text("\n".join(f"{e['at']}  {line}" for e in found if (line := describe_event(e))))


@group.command()
def cancel(task_id: str, as_json: AsJson = False) -> None:
    """Cancel a task."""
    show_result(Remote().post(f"/v1/tasks/{task_id}/cancel"), as_json)
