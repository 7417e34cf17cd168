"""`broker replay`."""

import json
from typing import Annotated, Any

import typer

from broker.cli.commands.run import show_result
from broker.cli.options import AsJson
from broker.cli.output import print_json, print_text, say
from broker.cli.remote import Remote

app = typer.Typer()

WAIT_S = 30


@app.command()
def replay(
    task_id: str,
    rerun: Annotated[bool, typer.Option("--rerun", help="Rerun it on its recorded replies, for nothing.")] = False,
    model: Annotated[str | None, typer.Option(help="Run it again, live, on this model.")] = None,
    executor: Annotated[str | None, typer.Option(help="Run it again, live, on this executor.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the exact request and result of each step of a task, or run it again."""
    remote = Remote()
    if rerun and (model or executor):
        raise typer.BadParameter("--rerun uses the recorded replies, so it takes no --model or --executor")
    if model or executor:
        changes = {name: value for name, value in {"model": model, "executor": executor}.items() if value}
        task = remote.post("/v1/tasks", submitted_request(remote, task_id) | changes)
        while task["status"] in ("queued", "running"):
            task = remote.get(f"/v1/tasks/{task['id']}", wait=WAIT_S)
        show_result(task, as_json)
        raise typer.Exit(int(task["status"] != "succeeded"))
    if rerun:
        _show_rerun(remote.post(f"/v1/tasks/{task_id}/rerun"), as_json)
    elif as_json:
        print_json(list(remote.items(f"/v1/tasks/{task_id}/steps")))
    else:
        for step in remote.items(f"/v1/tasks/{task_id}/steps"):
            note = step["rule"] or (f"${step['cost_usd']}" if step["cost_usd"] else "")
            print_text(f"--- {step['seq']}: {step['type']} {step['name']}  {note}")
            print_text(f"> {_one_line(step['request'])}\n< {_one_line(step['error'] or step['result'])}")


def submitted_request(remote: Remote, task_id: str) -> dict[str, Any]:
    """Without the playbook that was recorded with it, and without its webhook, whose owner expects no second task."""
    [submitted] = remote.get(f"/v1/tasks/{task_id}/events", limit=1)["items"]
    return {name: value for name, value in submitted["data"].items() if name not in ("playbook", "webhook")}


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
