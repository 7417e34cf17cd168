"""`broker keys`. It works on the store itself, so it needs no running server and no key."""

import getpass

import typer

from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_json, print_table, say

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(group, name="keys", help="Make, list and revoke API keys.")


@group.command()
def create(principal: str, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Make a key for a person or an app. It is shown only this once."""
    from broker.config.load import load_config
    from broker.identity import keys
    from broker.store import write_once

    made = write_once(load_config(config), keys.create, principal, by=_operator())
    if as_json:
        print_json(made)
    else:
        print(made["key"])
        say(f"Made {made['id']} for {principal}. The policy says what it may do.", "dim")


@group.command("list")
def list_keys(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """List keys, without their secrets."""
    from broker.config.load import load_config
    from broker.identity import keys
    from broker.store import write_once

    rows = write_once(load_config(config), keys.listing)
    print_table(rows, ("id", "principal", "created_at", "revoked_at"), as_json=as_json)


@group.command()
def revoke(key_id: str, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Revoke a key at once."""
    from broker.config.load import load_config
    from broker.identity import keys
    from broker.store import write_once

    write_once(load_config(config), keys.revoke, key_id, by=_operator())
    if as_json:
        print_json({"id": key_id, "revoked": True})
    else:
        say(f"Revoked {key_id}.")


def _operator() -> str:
    return f"local:{getpass.getuser()}"
