"""`broker budgets`."""

import uuid
from typing import Annotated, Any, Literal

import typer

from broker.cli.connection import connect, route
from broker.cli.options import AsJson
from broker.cli.output import print_json, print_table, say

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="budgets")

Reason = Annotated[str, typer.Option(help="For the audit trail.")]
Confirm = Annotated[bool, typer.Option("--confirm", help="For an unusual amount, or a name that nobody has yet.")]
COLUMNS = ("name", "for", "principal", "per", "status", "limit_usd", "spent_usd", "held_usd", "forecast_usd")


@group.callback(invoke_without_command=True)
def list_budgets(context: typer.Context, as_json: AsJson = False) -> None:
    """Show budgets with their forecasts, or change one."""
    if context.invoked_subcommand is None:
        found = connect().get("/v1/budgets")
        print_json(found["items"]) if as_json else _print(found["items"])
        for warning in found["warnings"]:
            say(f"Warning: {warning}", "yellow")


@group.command("set")
def set_budget(
    name: str,
    usd: str,
    subject: Annotated[str | None, typer.Option("--for", help="Such as team:support, a principal or *.")] = None,
    per: Literal["day", "week", "month", "total"] | None = None,
    each: Annotated[bool | None, typer.Option("--each/--shared", help="Whether each principal has a share.")] = None,
    timezone: str | None = None,
    as_json: AsJson = False,
) -> None:
    """Add a budget, or change one. What you leave out stays as it is."""
    old: dict[str, Any] = next(
        (budget for budget in connect().get("/v1/budgets")["items"] if budget["name"] == name), {}
    )
    given = {"for": subject, "per": per, "timezone": timezone}
    body = {key: value or old[key] for key, value in given.items() if value or old}
    body["each"] = old.get("each") if each is None else "principal" if each else None
    body |= {"limit_usd": usd, "base": old.get("version") or ""}
    _show(connect().request("PUT", route("budgets", name), body), as_json)


@group.command()
def remove(name: str, as_json: AsJson = False) -> None:
    """Remove a budget that was set here or in the console."""
    left = connect().request("DELETE", route("budgets", name))["items"]
    print_json(left) if as_json else _print(left)


@group.command("top-up")
def top_up(
    name: str,
    usd: str,
    principal: Annotated[str | None, typer.Option(help="Whose share, in a budget with `each`.")] = None,
    reason: Reason = "",
    confirm: Confirm = False,
    as_json: AsJson = False,
) -> None:
    """Raise a budget for its current window. Tasks that wait for it go on."""
    body = {"amount_usd": usd, "principal": principal, "reason": reason, "confirm": confirm}
    budget = connect().request("POST", route("budgets", name, "top-ups"), body, {"Idempotency-Key": uuid.uuid4().hex})
    _show(budget, as_json)
    if not as_json:
        say(f"To take it back: broker budgets undo {budget['top_ups'][-1]['id']}", "dim")


@group.command()
def undo(top_up_id: str, as_json: AsJson = False) -> None:
    """Take a top-up back."""
    _show(connect().post(route("top-ups", top_up_id, "undo")), as_json)


@group.command()
def ask(name: str, usd: str, reason: Reason = "", as_json: AsJson = False) -> None:
    """Ask for a top-up of a budget that covers you."""
    _show(connect().post(route("budgets", name, "requests"), {"amount_usd": usd, "reason": reason}), as_json)


@group.command()
def answer(
    request_id: str, decision: Literal["grant", "decline"], confirm: Confirm = False, as_json: AsJson = False
) -> None:
    """Grant or decline a request for a top-up."""
    _show(connect().post(route("budget-requests", request_id), {"decision": decision, "confirm": confirm}), as_json)


def _show(budget: dict[str, Any], as_json: bool) -> None:
    print_json(budget) if as_json else _print([budget])


def _print(budgets: list[dict[str, Any]]) -> None:
    print_table(budgets, (*COLUMNS, "runs_out_at", "renews_on"))
    for budget in budgets:
        name = budget["name"] + (f" for {budget['principal']}" if budget["principal"] else "")
        if budget["warning"]:
            say(f"Warning: {name}: {budget['warning']}", "yellow")
        if budget["needed_usd"]:
            say(f"{name} needs at least ${budget['needed_usd']} more. Waiting tasks: {budget['waiting_tasks']}.")
        for asked in (request for request in budget["requests"] if request["status"] == "open"):
            say(f"{asked['by']} asks for ${asked['amount_usd']} more in {name} ({asked['id']}). {asked['reason']}")
