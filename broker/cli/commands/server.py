"""Small questions for a running broker, and `broker api` for any other."""

import json
from itertools import islice
from typing import Annotated

import typer

from broker.cli import inputs
from broker.cli.connection import connect, download, first_items
from broker.cli.options import AsJson, TableFile
from broker.cli.output import print_json, print_table, print_text, table_format

app = typer.Typer()


@app.command()
def whoami(as_json: AsJson = False) -> None:
    """Show who the broker takes you for."""
    me = connect().get("/v1/me")
    if as_json:
        print_json(me)
    else:
        print_table([me | {name: ", ".join(me[name]) for name in ("teams", "roles")}], list(me))


@app.command()
def audit(
    where: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Any of type, principal, task, action and effect.")
    ] = None,
    start: Annotated[str | None, typer.Option("--from", help="A month, a date or a time, in UTC.")] = None,
    end: Annotated[str | None, typer.Option("--to", help="Is not included.")] = None,
    after: Annotated[
        int | None, typer.Option(min=0, help="Print all since this `seq` as JSON lines, oldest first, with arguments.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Default: 50, or all with --after.")] = None,
    output: TableFile = None,
    as_json: AsJson = False,
) -> None:
    """List policy decisions and admin actions, newest first."""
    query = inputs.pairs(where) | {"from": start, "to": end}
    if output:
        download("/v1/audit/export", output, **query | {"format": table_format(output)})
        return
    if after is not None:
        for entry in islice(
            connect().items("/v1/audit", **query | {"after": after, "facts": True, "limit": 1000}), limit
        ):
            print(json.dumps(entry))
        return
    rows = first_items("/v1/audit", limit or 50, **query)
    print_table(rows, ("at", "principal", "action", "object", "effect", "summary"), as_json=as_json)


@app.command()
def notifications(as_json: AsJson = False) -> None:
    """List the messages that have not been delivered."""
    columns = ("id", "target", "topic", "attempts", "next_attempt_at", "last_error")
    print_table(list(connect().items("/v1/notifications")), columns, as_json=as_json)


@app.command("webhook-secret")
def webhook_secret(
    rotate: Annotated[bool, typer.Option("--rotate", help="Replace it first.")] = False, as_json: AsJson = False
) -> None:
    """Print the secret that signs your tasks' webhooks."""
    found = connect().post("/v1/webhook-secret/rotate") if rotate else connect().get("/v1/webhook-secret")
    print_json(found) if as_json else print_text(found["secret"])


@app.command()
def metrics() -> None:
    """Print the Prometheus metrics."""
    download("/metrics", None)


@app.command()
def api(
    method: str,
    path: Annotated[str, typer.Argument(help="Such as /v1/tasks?status=failed.")],
    body: Annotated[str | None, typer.Argument(help="JSON, a file of it, or - for stdin.")] = None,
) -> None:
    """Send any request to the REST API, and print the JSON that comes back."""
    if not path.startswith("/") or path.startswith("//"):
        raise typer.BadParameter("give a path such as /v1/tasks, since the key is only for BROKER_URL")
    print_json(connect().request(method.upper(), path, inputs.read_object(body) if body else None))
