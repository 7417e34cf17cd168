"""`broker spend`."""

from typing import Annotated

import typer

from broker.cli.options import AsJson
from broker.cli.output import print_table
from broker.cli.remote import Remote

app = typer.Typer()


@app.command()
def spend(
    by: Annotated[str, typer.Option(help="Dimensions, with commas between them.")] = "team",
    start: Annotated[str | None, typer.Option("--from", metavar="DATE")] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="DATE")] = None,
    as_json: AsJson = False,
) -> None:
    """Sum up what was spent."""
    rows = list(Remote().items("/v1/spend", by=by, **{"from": start, "to": end}))
    dimensions = [name.strip() for name in by.split(",")]
    print_table(rows, (*dimensions, "input_tokens", "output_tokens", "cost_usd"), as_json=as_json)
