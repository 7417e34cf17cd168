"""`broker ledger`."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import typer

from broker.cli import inputs
from broker.cli.connection import connect, first_items, is_remote
from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_json, print_table, print_text, say
from broker.errors import SetupError

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(group, name="ledger", help="Read the books, and check them against themselves or an invoice.")

Heading = Annotated[str | None, typer.Option(metavar="HEADING")]
_HEAD = re.compile(r"\b[1-9]\d{0,17}:[0-9a-f]{64}\b|(?<![^\s\"])0:(?![^\s\"])")


@group.command()
def rows(
    task: Annotated[str | None, typer.Option(metavar="ID")] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as team=support.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="`broker export` gives them all.")] = 100,
    as_json: AsJson = False,
) -> None:
    """List ledger rows, oldest first."""
    found = first_items("/v1/ledger", limit, **{"task": task} | inputs.pairs(where))
    columns = ("at", "type", "task_id", "model", "basis", "input_tokens", "output_tokens", "cost_usd")
    print_table(found, columns, as_json=as_json)


@group.command()
def head(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Print the head of the hash chain. Keep it where the broker's operators cannot change it."""
    from broker.cli import local
    from broker.ledger import verify

    found = connect().get("/v1/ledger/head") if is_remote(config) else {"head": local.report(config, verify.head)}
    if as_json:
        print_json(found)
    else:
        print_text(found["head"])


@group.command()
def verify(
    earlier: Annotated[str | None, typer.Option("--head", help="An earlier head, or a file that holds one.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Check the hash chain, roll-ups and balances. It reads the store or, with no config here, asks the server."""
    from broker.cli import local
    from broker.ledger.verify import verify

    kept = None if earlier is None else _head_in(earlier)
    if is_remote(config):
        result = connect().get("/v1/ledger/verify", head=kept)
    else:
        result = local.report(config, verify, kept).model_dump()
    if as_json:
        print_json(result)
    elif result["ok"]:
        print_text(f"The books are intact: {result['rows']} rows. Head: {result['head']}")
    else:
        print_text(f"The books are not intact. {result['fault']['problem']}")
    raise typer.Exit(0 if result["ok"] else 1)


@group.command()
def reconcile(
    invoice: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The provider's cost export, as CSV.")],
    provider: Annotated[str | None, typer.Option(help="Its name in the config, if there are several.")] = None,
    day_column: Heading = None,
    model_column: Heading = None,
    cost_column: Heading = None,
    dates: Annotated[Literal["dmy", "mdy"] | None, typer.Option(help="How to read 01/02/2027.")] = None,
    decimal: Annotated[Literal[".", ","] | None, typer.Option(help="How to read 1,234.")] = None,
    encoding: str = "utf-8-sig",
    tz: Annotated[str, typer.Option(help="The time zone of the invoice's days.")] = "UTC",
    tolerance: Annotated[str | None, typer.Option(metavar="USD", help="A smaller difference is rounding.")] = None,
    adjust: Annotated[bool, typer.Option("--adjust", help="Book each difference as an adjustment row.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare an invoice with the ledger, by day and model."""
    from broker.cli.invoice import Layout, read_invoice

    try:
        zone = ZoneInfo(tz)
    except (LookupError, ValueError, OSError):
        raise SetupError(f"--tz: {tz!r} is not a time zone. Give one such as Europe/Berlin.") from None
    layout = Layout({"day": day_column, "model": model_column, "cost": cost_column}, dates, decimal, encoding, zone)
    options = {"provider": provider, "tz": tz, "tolerance_usd": tolerance, "adjust": adjust}
    client = connect()
    result = client.post("/v1/ledger/reconcile", {"lines": read_invoice(invoice, layout), **options})
    if as_json:
        print_json(result)
        return
    print_table(result["items"], ("day", "model", "invoice_usd", "ledger_usd", "variance_usd", "status"))
    sums = (f"{name} ${result[f'{name}_usd']}".replace("$-", "-$") for name in ("invoice", "ledger", "variance"))
    say(f"{', '.join(sums).capitalize()}.")
    if any(item["status"] == "differs" for item in result["items"]):
        say("To book the differences, run it again with --adjust. They count against company-wide budgets.", "dim")
    if any(item["status"] == "adjusted" for item in result["items"]):
        for budget in client.get("/v1/budgets")["items"]:
            if budget["for"] == "*" and not budget["each"] and budget["status"] == "used_up":
                say(f"Warning: budget {budget['name']!r} is used up, which stops every team. Top it up.", "yellow")


def _head_in(given: str) -> str:
    text = Path(given).read_text(errors="replace") if os.path.isfile(given) else given
    if found := _HEAD.search(text.lower()):
        return found[0]
    raise SetupError("--head: give what `broker ledger head` printed, or a file that holds it.")
