"""`broker people`, `broker sign-ins` and `broker connections`."""

from typing import Annotated

import typer

from broker.cli.connection import connect, route
from broker.cli.options import AsJson
from broker.cli.output import print_json, print_or_say, print_table

app = typer.Typer()
sign_ins = typer.Typer()
app.add_typer(sign_ins, name="sign-ins")
connections = typer.Typer()
app.add_typer(connections, name="connections")

Whose = Annotated[str | None, typer.Option(help="Default: you.")]


@app.command()
def people(search: Annotated[str, typer.Argument(help="Part of a name.")] = "", as_json: AsJson = False) -> None:
    """List people and apps, with their teams and sign-ins."""
    found = list(connect().items("/v1/people", search=search))
    if as_json:
        print_json(found)
        return
    rows = [
        person
        | {name: ", ".join(person[name]) for name in ("teams", "groups")}
        | {"sign_ins": ", ".join(sign_in["client"] for sign_in in person["sign_ins"])}
        for person in found
    ]
    print_table(rows, ("principal", "teams", "groups", "keys", "sign_ins", "last_seen_at"))


@sign_ins.callback(invoke_without_command=True)
def list_sign_ins(
    context: typer.Context,
    principal: Whose = None,
    as_json: AsJson = False,
) -> None:
    """List the browsers and devices where someone is signed in."""
    if context.invoked_subcommand is None:
        rows = list(connect().items("/v1/sign-ins", principal=principal))
        print_table(rows, ("id", "client", "created_at", "renewed_at", "expires_at"), as_json=as_json)


@sign_ins.command()
def end(sign_in_id: str, as_json: AsJson = False) -> None:
    """End a sign-in at once."""
    ended = connect().post(route("sign-ins", sign_in_id, "end"))
    print_or_say(ended, as_json, f"Ended {ended['principal']}'s sign-in with {ended['client']}.")


@connections.callback(invoke_without_command=True)
def list_connections(context: typer.Context, principal: Whose = None, as_json: AsJson = False) -> None:
    """List the connectors that take a person's own account. Connect one in the console, at /account."""
    if context.invoked_subcommand is None:
        rows = list(connect().items("/v1/connections", principal=principal))
        print_table(rows, ("connector", "principal", "connected_at"), as_json=as_json)


@connections.command("end")
def end_connection(connector: str, principal: Whose = None, as_json: AsJson = False) -> None:
    """Disconnect an account, and revoke its tokens."""
    ended = connect().request("DELETE", route("connections", connector), principal=principal)
    print_or_say(ended, as_json, f"Disconnected {ended['principal']} from {connector}.")
