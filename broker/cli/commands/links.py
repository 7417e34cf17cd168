"""`broker links`."""

from typing import Annotated

import typer

from broker.cli.connection import connect, route
from broker.cli.options import AsJson
from broker.cli.output import print_json, print_or_say, print_table, print_text, say

app, links = typer.Typer(), typer.Typer()
app.add_typer(links, name="links")

Whose = Annotated[str | None, typer.Option(help="Someone else, which needs `admin keys`.")]


@links.callback(invoke_without_command=True)
def list_links(context: typer.Context, principal: Whose = None, as_json: AsJson = False) -> None:
    """List and change your linked accounts at forges and in Slack."""
    if context.invoked_subcommand is None:
        rows = list(connect().items("/v1/links", principal=principal))
        print_table(rows, ("service", "name", "linked_at"), as_json=as_json)


@links.command("add")
def begin_link(
    service: str,
    name: Annotated[str, typer.Argument(help="Your account's name there. In Slack, your member ID.")],
    team: Annotated[str | None, typer.Option(help="Which team pays, if you are in several.")] = None,
    as_json: AsJson = False,
) -> None:
    """Link an account, so that what you ask for there runs as you."""
    link = connect().request("PUT", route("links", service), {"name": name, "team": team})
    say(f"Within an hour, post this as {link['name']}, in a comment that the broker hears of:")
    print_json(link) if as_json else print_text(link["proof"])


@links.command("end")
def end_link(service: str, principal: Whose = None, as_json: AsJson = False) -> None:
    """Unlink an account."""
    ended = connect().request("DELETE", route("links", service), principal=principal)
    print_or_say(ended, as_json, f"No account at {service} is linked now.")
