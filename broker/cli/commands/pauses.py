"""`broker pause` and `broker unpause`."""

from typing import Annotated

import typer

from broker.cli.connection import connect
from broker.cli.options import AsJson
from broker.cli.output import print_table, say

app = typer.Typer()

Subject = Annotated[str, typer.Option("--for", metavar="SUBJECT", help="A principal, team:NAME or another role.")]


@app.command()
def pause(
    subject: Subject = "*",
    reason: Annotated[str, typer.Option(help="Everyone who is refused sees it.")] = "",
    only_list: Annotated[bool, typer.Option("--list", help="Show who is paused, and change nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Stop the model and tool calls of a person, a team or everyone. Tasks wait."""
    client = connect()
    found = client.get("/v1/pauses") if only_list else client.post("/v1/pauses", {"for": subject, "reason": reason})
    _show(found["items"], as_json)


@app.command()
def unpause(subject: Subject = "*", as_json: AsJson = False) -> None:
    """End a pause, and show those that remain."""
    _show(connect().post("/v1/pauses/end", {"for": subject})["items"], as_json)


def _show(pauses: list[dict[str, str]], as_json: bool) -> None:
    if pauses or as_json:
        print_table(pauses, ("for", "by", "at", "reason"), as_json=as_json)
    else:
        say("Nothing is paused.")
