"""`broker spend` and `broker export`."""

from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from broker.cli.connection import connect, download
from broker.cli.options import AsJson, TableFile
from broker.cli.output import print_table, save_table, say
from broker.errors import SetupError

app = typer.Typer()

Start = Annotated[str | None, typer.Option("--from", metavar="DATE", help="A month, a date or a time.")]
End = Annotated[str | None, typer.Option("--to", metavar="DATE", help="Is not included.")]
Zone = Annotated[str, typer.Option(help="The time zone of dates, such as Europe/Berlin.")]
Only = Annotated[
    list[str] | None, typer.Option(metavar="DIMENSION=VALUE", help="Such as team=support or label:project=x.")
]


def _filters(start: str | None, end: str | None, tz: str, where: list[str] | None) -> dict[str, str]:
    query = {name: value for name, value in {"from": start, "to": end, "tz": tz}.items() if value}
    for condition in where or ():
        name, equals, value = condition.partition("=")
        if not equals or name in query:
            raise SetupError(f"--where {condition}: give each dimension once, as DIMENSION=VALUE.")
        query[name] = value
    return query


@app.command()
def spend(
    by: Annotated[str, typer.Option(help="Dimensions, with commas between them. A label is label:KEY.")] = "team",
    start: Start = None,
    end: End = None,
    tz: Zone = "UTC",
    where: Only = None,
    costliest: Annotated[int | None, typer.Option(metavar="N", help="List the N costliest tasks instead.")] = None,
    output: TableFile = None,
    as_json: AsJson = False,
) -> None:
    """Sum up what was spent."""
    filters = _filters(start, end, tz, where)
    if costliest is not None:
        tasks = connect().get("/v1/spend/tasks", **filters | {"limit": costliest})["items"]
        shown = ("task_id", "at", "principal", "team", "kind", "cost_usd", "estimated_usd")
        save_table(tasks, shown, output) if output else print_table(tasks, shown, as_json=as_json)
        return
    report = connect().get("/v1/spend", **filters | {"by": by})
    dimensions = list(dict.fromkeys(name.strip() for name in by.split(",") if name.strip()))
    columns = (*dimensions, "input_tokens", "output_tokens", "cost_usd", "estimated_usd")
    rows = report["items"]
    if output:
        save_table(rows, columns, output)
    else:
        print_table(rows if as_json else _named(rows, dimensions, filters), columns, as_json=as_json)
    if not as_json:
        total = report["total"]
        parts = (f"${total[f'{basis}_usd']} {basis}" for basis in ("metered", "reported", "flat", "estimated"))
        say(f"Total ${total['cost_usd']}: {', '.join(parts)}.")


def _named(rows: list[dict[str, Any]], dimensions: list[str], filters: dict[str, str]) -> list[dict[str, Any]]:
    """Leaves no blank cell. What invoices have added is the only spend of no principal, and gets rows of its own."""
    if all(row[name] for row in rows for name in dimensions):
        return rows
    query = filters | {"by": ",".join(dimensions), "principal": ""}
    adjustments = [] if filters.get("principal") else connect().get("/v1/spend", **query)["items"]
    adjusted = {tuple(row[name] for name in dimensions): row for row in adjustments}
    named = []
    for row in rows:
        blank = [name for name in dimensions if not row[name]]
        if blank and (part := adjusted.get(tuple(row[name] for name in dimensions))):
            named.append(part | dict.fromkeys(blank, "(invoice adjustments)"))
            if part == row:
                continue
            row = row | {"cost_usd": f"{Decimal(row['cost_usd']) - Decimal(part['cost_usd']):f}"}
        named.append(row | dict.fromkeys(blank, "(none)"))
    return named


@app.command()
def export(
    format: Annotated[
        Literal["csv", "xlsx", "jsonl", "focus", "sqlite"] | None,
        typer.Option(help="Default: csv, or xlsx for such a file."),
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", dir_okay=False, help="Default: stdout.")] = None,
    start: Start = None,
    end: End = None,
    tz: Zone = "UTC",
    where: Only = None,
    delimiter: Annotated[
        Literal["comma", "semicolon"], typer.Option(help="Semicolons come with decimal commas.")
    ] = "comma",
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Write out ledger rows."""
    format = format or ("xlsx" if output and output.suffix.lower() == ".xlsx" else "csv")
    query = _filters(start, end, tz, where) | {"format": "jsonl" if as_json else format, "delimiter": delimiter}
    if query["format"] != "sqlite":
        download("/v1/ledger/export", output, **query)
    elif output is None:
        raise SetupError("A SQLite export needs a file. Add `-o ledger.db`.")
    else:
        from broker.cli import sqlite_export

        sqlite_export.save(connect().chunks("/v1/ledger/export", **query | {"format": "jsonl"}), output)
