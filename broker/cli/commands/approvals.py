"""`broker approvals`."""

import json
from typing import Annotated, Any

import typer

from broker.cli.connection import connect, first_items, route
from broker.cli.options import AsJson
from broker.cli.output import clipped, plain, print_json, print_or_say, print_table, say

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="approvals")

Reason = Annotated[str, typer.Option(help="It goes on record and, with a refusal, to the model.")]


@group.callback(invoke_without_command=True)
def list_approvals(
    context: typer.Context, limit: Annotated[int, typer.Option(min=1)] = 50, as_json: AsJson = False
) -> None:
    """List the approvals that wait for you, or decide one."""
    if context.invoked_subcommand is None:
        found = first_items("/v1/approvals", limit)
        rows = found if as_json else [approval | {"wants": _summary(approval)} for approval in found]
        print_table(rows, ("id", "principal", "team", "wants", "expires_at"), as_json=as_json)
        if len(found) == limit and (pending := connect().get("/v1/approvals/count")["pending"]) > limit:
            say(f"These are the oldest {limit} of {pending}. Raise --limit to see more.", "dim")


@group.command()
def count(as_json: AsJson = False) -> None:
    """Count the approvals that wait for you."""
    found = connect().get("/v1/approvals/count")
    print_json(found if as_json else found["pending"])


@group.command()
def show(approval_id: str, as_json: AsJson = False) -> None:
    """Show the exact call, with a diff for an edit."""
    approval = connect().get(route("approvals", approval_id))
    if as_json:
        print_json(approval)
        return
    for field in ("id", "status", "task_id", "principal", "on_behalf_of", "team", "tool", "rule", "expires_at"):
        if approval[field]:
            print(f"{field:<13}{plain(approval[field])}")
    for field, value in (approval.get("session") or {}).items():
        if value and field != "id":
            print(f"{'session' if field == 'name' else field:<13}{plain(value)}")
    for message in approval["messages"]:
        print(f"{'message':<13}{_said(message)}")
    if approval["agent_reason"]:
        print(f"{'agent':<13}{plain(approval['agent_reason'])}")
    print_json(approval["args"])
    if approval["diff"]:
        print(plain(approval["diff"]), end="")


@group.command()
def approve(approval_id: str, reason: Reason = "", as_json: AsJson = False) -> None:
    """Let this one call run."""
    approval = connect().get(route("approvals", approval_id))
    late = [message for message in approval["messages"] if message["at"] >= approval["requested_at"]]
    if late and approval["status"] == "pending":
        say("\n".join(["Said to the task since it asked:", *map(_said, late)]))
        typer.confirm("Approve all the same?", abort=True, err=True)
    _decide(approval_id, as_json, decision="approve", reason=reason, messages_seen=len(approval["messages"]))


@group.command()
def deny(approval_id: str, reason: Reason = "", as_json: AsJson = False) -> None:
    """Refuse it."""
    _decide(approval_id, as_json, decision="deny", reason=reason)


def _decide(approval_id: str, as_json: bool, **answer: object) -> None:
    approval = connect().post(route("approvals", approval_id), answer)
    print_or_say(approval, as_json, f"{approval['status'].capitalize()}: {_summary(approval)}")


def _said(message: dict[str, str]) -> str:
    return f"{plain(message['by'])}: {plain(message['text'])}"


def _summary(approval: dict[str, Any]) -> str:
    call = f"{approval['tool']} {json.dumps(approval['args'])}"
    text = call if approval["tool"] else f"submit {approval['kind']}: {json.dumps(approval['title'])}"
    text = clipped(text)
    is_news = approval["messages"] and approval["status"] == "pending"
    return f"{text} (there are messages: see `broker approvals show`)" if is_news else text
