"""`broker sessions`."""

import json
from typing import Annotated

import typer

from broker.cli.connection import connect, first_items, route
from broker.cli.options import AsJson
from broker.cli.output import clipped, plain, print_json, print_table

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="sessions")

Limit = Annotated[int, typer.Option(min=1)]


@group.callback(invoke_without_command=True)
def list_sessions(
    context: typer.Context,
    principal: str | None = None,
    team: str | None = None,
    client: str | None = None,
    repo: str | None = None,
    name: Annotated[str | None, typer.Option(help="The agent's own id for its session.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List the sessions of agents that the broker did not start, or show one."""
    if context.invoked_subcommand is None:
        found = first_items("/v1/sessions", limit, principal=principal, team=team, client=client, repo=repo, name=name)
        columns = ("id", "principal", "client", "repo", "started_at", "model_calls", "cost_usd")
        print_table(found, columns, as_json=as_json)


@group.command()
def show(session_id: str, as_json: AsJson = False) -> None:
    """Show a session and what it has cost."""
    session = connect().get(route("sessions", session_id))
    if as_json:
        print_json(session)
        return
    for field, value in session.items():
        if value is not None:
            print(f"{field:<14}{plain(value)}")


@group.command()
def calls(session_id: str, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List its judged tool calls, newest first."""
    found = first_items(route("sessions", session_id, "calls"), limit)
    rows = found if as_json else [call | {"args": clipped(json.dumps(call["args"]))} for call in found]
    print_table(rows, ("at", "tool", "effect", "approval_status", "args"), as_json=as_json)
