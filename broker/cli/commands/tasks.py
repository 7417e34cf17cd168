"""`broker tasks`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from broker.cli import inputs
from broker.cli.connection import connect, download, first_items, route
from broker.cli.following import exit_code, follow, show_result
from broker.cli.options import AsJson, Since
from broker.cli.output import print_json, print_table, print_text
from broker.events import parse_event
from broker.narration import describe_event

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="tasks")

Output = Annotated[Path | None, typer.Option("--output", "-o", dir_okay=False, help="Default: stdout.")]


@group.callback(invoke_without_command=True)
def list_tasks(
    context: typer.Context,
    status: Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"] | None = None,
    search: Annotated[str | None, typer.Option(metavar="WORDS", help="Words of the request or result.")] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="DATE")] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="DATE", help="Is not included.")] = None,
    outcome: Literal["verified", "unverified", "rejected"] | None = None,
    kind: str | None = None,
    executor: str | None = None,
    label: Annotated[str | None, typer.Option(metavar="KEY=VALUE")] = None,
    principal: str | None = None,
    team: str | None = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Only the children of this task.")] = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
    as_json: AsJson = False,
) -> None:
    """List or search the newest tasks, or look at one."""
    if context.invoked_subcommand is None:
        filters = {"q": search, "from": start, "to": end, "status": status, "outcome": outcome, "kind": kind}
        filters |= {"executor": executor, "label": label, "principal": principal, "team": team, "parent": parent}
        tasks = first_items("/v1/tasks", limit, **filters)
        estimates = ["estimated_usd"] if any(float(task["estimated_usd"]) for task in tasks) else []
        print_table(tasks, ("id", "status", "executor", "cost_usd", *estimates, "title"), as_json=as_json)


@group.command()
def show(task_id: str, as_json: AsJson = False) -> None:
    """Show a task's result."""
    show_result(connect().get(route("tasks", task_id)), as_json)


@group.command()
def wait(
    task_id: str, timeout: Annotated[float | None, typer.Option(metavar="SECONDS")] = None, as_json: AsJson = False
) -> None:
    """Wait until a task has ended or needs a person, and exit as `run` does."""
    task = connect().wait(task_id, float("inf") if timeout is None else timeout).model_dump(mode="json")
    show_result(task, as_json)
    raise typer.Exit(exit_code(task))


@group.command("follow")
def follow_task(task_id: str, as_json: AsJson = False) -> None:
    """Watch a task until it ends. Ctrl-C leaves it running."""
    follow(client := connect(), task_id)
    show_result(task := client.get(route("tasks", task_id)), as_json)
    raise typer.Exit(exit_code(task))


@group.command()
def events(task_id: str, as_json: AsJson = False) -> None:
    """Show what has happened in a task."""
    found = list(connect().items(route("tasks", task_id, "events"), limit=1000))
    if as_json:
        print_json(found)
    else:
        print_text(
            "\n".join(
                f"{e['at']}  {line}" for e in found if (line := describe_event(parse_event(e["type"], e["data"])))
            )
        )


@group.command()
def cancel(task_id: str, as_json: AsJson = False) -> None:
    """Cancel a task."""
    show_result(connect().post(route("tasks", task_id, "cancel")), as_json)


@group.command()
def tell(task_id: str, text: Annotated[str, typer.Argument(help="Or - for stdin.")], as_json: AsJson = False) -> None:
    """Answer or steer a task that has not ended."""
    show_result(connect().tell(task_id, inputs.text_or_stdin(text)).model_dump(mode="json"), as_json)


@group.command()
def feedback(
    task_id: str,
    verdict: Literal["accept", "refuse"],
    label: Annotated[str | None, typer.Option(help="What kind of failure it was.")] = None,
    comment: str = "",
    as_json: AsJson = False,
) -> None:
    """Say whether an ended task's result was any good."""
    task = connect().feedback(task_id, verdict == "accept", label=label, comment=comment)
    print_table([task.model_dump()["feedback"]], ("accepted", "label", "by"), as_json=as_json)


@group.command()
def todos(
    task_id: str,
    replace: Annotated[str | None, typer.Option("--set", help='{"todos": [...]} as JSON, a file or -.')] = None,
    as_json: AsJson = False,
) -> None:
    """Show or replace a task's todo list."""
    path = route("tasks", task_id, "todos")
    found = connect().request("PUT", path, inputs.read_object(replace)) if replace else connect().get(path)
    print_table(found["todos"], ("status", "text"), as_json=as_json)


@group.command()
def files(task_id: str, as_json: AsJson = False) -> None:
    """List the files in a task's workspace."""
    print_table(list(connect().items(route("tasks", task_id, "files"), limit=1000)), ("path",), as_json=as_json)


@group.command("download")
def download_file(task_id: str, path: str, output: Output = None) -> None:
    """Get one of those files."""
    download(route("tasks", task_id, "files", path), output)


@group.command()
def archive(task_id: str, output: Output = None) -> None:
    """Get the zip or tar file that a task was submitted with."""
    download(route("tasks", task_id, "archive"), output)


@group.command()
def changes(task_id: str, as_json: AsJson = False) -> None:
    """List the files that a task has added, changed or deleted."""
    found = connect().items(route("tasks", task_id, "changes"), limit=1000)
    print_table(list(found), ("change", "path"), as_json=as_json)


@group.command()
def patch(
    task_id: str,
    since: Since = "task",
    output: Output = None,
    ignored: Annotated[bool, typer.Option("--ignored", help="Also new files that .gitignore names.")] = False,
    repo: Annotated[str, typer.Option(metavar="FOLDER", help="With -o: the folder that the task was given.")] = "",
) -> None:
    """Get a task's changes, for `git apply`."""
    if not repo:
        download(route("tasks", task_id, "patch"), output, ignored=ignored, since=since)
    elif output:
        from broker.cli import repos

        repos.save_patch(task_id, output, repo, ignored=ignored, since=since)
    else:
        raise typer.BadParameter("--repo needs -o FILE.")
