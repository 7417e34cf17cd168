"""`broker replay`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from broker.cli.connection import connect, route
from broker.cli.following import exit_code, show_result
from broker.cli.options import AsJson
from broker.cli.output import print_json, print_text, say

if TYPE_CHECKING:
    from broker.client import Client

app = typer.Typer()


@app.command()
def replay(
    task_id: str,
    rerun: Annotated[bool, typer.Option("--rerun", help="Rerun it on its recorded replies, for nothing.")] = False,
    model: Annotated[str | None, typer.Option(help="Run it again, live, on this model.")] = None,
    executor: Annotated[str | None, typer.Option(help="Run it again, live, on this executor.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the exact request and result of each step of a task, or run it again."""
    client = connect()
    if rerun and (model or executor):
        raise typer.BadParameter("--rerun uses the recorded replies, so it takes no --model or --executor")
    if model or executor:
        changes = {name: value for name, value in {"model": model, "executor": executor}.items() if value}
        task = client.run(**submitted_request(client, task_id) | changes).model_dump(mode="json")
        show_result(task, as_json)
        raise typer.Exit(exit_code(task))
    if rerun:
        _show_rerun(client.post(route("tasks", task_id, "rerun")), as_json)
    elif as_json:
        print_json(list(client.items(route("tasks", task_id, "steps"))))
    else:
        for step in client.items(route("tasks", task_id, "steps")):
            note = step["rule"] or (f"${step['cost_usd']}" if step["cost_usd"] else "")
            note += " (estimated)" if step["basis"] == "estimated" else ""
            print_text(f"--- {step['seq']}: {step['type']} {step['name']}  {note}")
            print_text(f"> {_one_line(step['request'])}\n< {_one_line(step['error'] or step['result'])}")


def submitted_request(client: "Client", task_id: str) -> dict[str, Any]:
    """For a comparison, which must not push."""
    from broker.schemas.tasks import request_again

    submitted = client.get(route("tasks", task_id, "events"), limit=1)["items"][0]["data"]
    has_archive = "archive" in submitted.get("workspace", {})
    archive = b"".join(client.chunks(route("tasks", task_id, "archive"))) if has_archive else None
    return request_again(submitted, archive) | ({"deliver": "none"} if "delivery" in submitted else {})


def _show_rerun(rerun: dict[str, Any], as_json: bool) -> None:
    difference = rerun["difference"]
    if as_json:
        print_json(rerun)
    elif difference:
        say(f"After {rerun['steps']} steps, event {difference['seq']} differs at {difference['place']}:", "bold")
        print_text(f"- {_one_line(difference['recorded'])}\n+ {_one_line(difference['now'])}")
    else:
        say(f"All {rerun['steps']} steps go the same way today.", "bold")
    raise typer.Exit(int(bool(difference)))


def _one_line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
