"""`broker keys`. Beside a config it works on the store itself, with no server and no key. Elsewhere it asks one."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from broker.cli.connection import connect, is_remote, operator, route
from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_json, print_or_say, print_table, say

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(group, name="keys", help="Make, list, rotate and revoke API keys.")

Names = Annotated[list[str] | None, typer.Option(help="Give it once for each.")]
UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@group.command()
def create(
    principal: str,
    expires_in: Annotated[str | None, typer.Option(help="Such as 90d or 12h. Default: never.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Make a key for a person or an app. It is shown only this once."""
    lifetime_ms = None if expires_in is None else _duration_ms(expires_in)
    if lifetime_ms == 0:
        raise typer.BadParameter("the key would never work. For one that does not expire, leave --expires-in out.")
    if is_remote(config):
        made = connect().post("/v1/keys", {"principal": principal, "expires_in_s": lifetime_ms and lifetime_ms // 1000})
    else:
        made = _on_store(config, "create", principal, by=operator(), lifetime_ms=lifetime_ms)
    _show_new(made, as_json)


@group.command()
def rotate(
    key_id: str,
    grace: Annotated[str, typer.Option(help="How long the old key goes on working.")] = "1h",
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Make a key to replace another, which then expires."""
    if is_remote(config):
        made = connect().post(route("keys", key_id, "rotate"), {"grace_s": _duration_ms(grace) // 1000})
    else:
        made = _on_store(config, "rotate", key_id, by=operator(), grace_ms=_duration_ms(grace))
    _show_new(made, as_json)


@group.command("list")
def list_keys(
    search: Annotated[str | None, typer.Argument(help="A part of a principal or an id.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """List keys, without their secrets."""
    rows = (
        list(connect().items("/v1/keys", search=search))
        if is_remote(config)
        else _on_store(config, "listing", search=search)
    )
    print_table(rows, ("id", "principal", "status", "created_at", "expires_at", "last_used_at"), as_json=as_json)


@group.command()
def show(key_id: str, as_json: AsJson = False) -> None:
    """Ask a running broker what a key may do."""
    key = connect().get(route("keys", key_id))
    if as_json:
        print_json(key)
    else:
        say(f"{key['principal']}, {key['status']}. Budgets: {', '.join(key['budgets']) or 'none'}.")
        print_table(key["rules"], ("effect", "action", "object", "condition", "subject", "place"))


@app.command("add-team")
def add_team(
    name: str,
    member: Names = None,
    executor: Names = None,
    model: Names = None,
    tool: Names = None,
    budget: Annotated[str | None, typer.Option(metavar="USD", help="For each month.")] = None,
    timezone: Annotated[str, typer.Option(help="Of the budget.")] = "UTC",
    key_for: Annotated[str | None, typer.Option(help="A new app, which joins the team and gets a key.")] = None,
    as_json: AsJson = False,
) -> None:
    """Have a running broker set up a team: its rules, its budget and its first key."""
    lists = {"members": member or [], "executors": executor or [], "models": model or [], "tools": tool or []}
    made = connect().post(
        "/v1/teams", lists | {"name": name, "limit_usd": budget, "timezone": timezone, "key_for": key_for}
    )
    if as_json:
        print_json(made)
        return
    say(f"Added to the policy:\n{made['rules']}")
    if made["key"]:
        _show_new(made["key"], as_json=False)


@group.command()
def revoke(key_id: str, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Revoke a key at once."""
    if is_remote(config):
        connect().post(route("keys", key_id, "revoke"))
    else:
        _on_store(config, "revoke", key_id, by=operator())
    print_or_say({"id": key_id, "revoked": True}, as_json, f"Revoked {key_id}.")


def _on_store(config: Path, unit: str, *args: Any, **options: Any) -> Any:
    from broker.config.load import load_config
    from broker.identity import keys
    from broker.store import write_once

    return write_once(load_config(config, needs_secrets=False), getattr(keys, unit), *args, **options)


def _show_new(made: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(made)
    else:
        print(made["key"])
        say(f"Made {made['id']} for {made['principal']}. The policy says what it may do.", "dim")


def _duration_ms(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,5}) ?([smhd])", text.strip().lower())):
        raise typer.BadParameter(f"{text!r} is not a duration. Write a number and s, m, h or d, such as 90d.")
    return int(found[1]) * UNIT_S[found[2]] * 1000
