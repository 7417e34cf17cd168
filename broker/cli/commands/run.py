"""`broker run`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from broker.cli.options import AsJson
from broker.cli.output import print_json, print_text, say
from broker.cli.progress import describe_ending, describe_event
from broker.cli.remote import Remote
from broker.errors import SetupError

app = typer.Typer()


@app.command()
def run(
    input: Annotated[str, typer.Argument(help="What to do, or - to read that from stdin.")],
    file: Annotated[list[Path] | None, typer.Option("--file", "-f", help="A text file for the workspace.")] = None,
    repo: Annotated[str | None, typer.Option(help="A folder to upload, or a git URL for the broker to clone.")] = None,
    ref: Annotated[str | None, typer.Option(help="The branch, tag or commit to clone.")] = None,
    environment: str | None = None,
    read_only: Annotated[list[str] | None, typer.Option(metavar="GLOB")] = None,
    hidden: Annotated[list[str] | None, typer.Option(metavar="GLOB")] = None,
    check: Annotated[list[str] | None, typer.Option(metavar="COMMAND", help="It must pass on the result.")] = None,
    patch: Annotated[Path | None, typer.Option(dir_okay=False, help="Where to save the changes.")] = None,
    kind: str | None = None,
    executor: str | None = None,
    team: str | None = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE")] = None,
    max_cost: Annotated[str | None, typer.Option(metavar="USD")] = None,
    max_steps: int | None = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a task: progress on stderr, then the answer on stdout. Ctrl-C cancels it."""
    from broker.cli import repos

    if patch and not patch.parent.is_dir():
        raise SetupError(f"There is no folder {patch.parent} for the patch.")
    workspace = {"ref": ref, "environment": environment, "read_only": read_only, "hidden": hidden}
    workspace |= repos.source(repo, hidden or []) if repo else {}
    request = {
        "workspace": {name: value for name, value in workspace.items() if value} or None,
        "checks": [{"command": command} for command in check] if check else None,
        "input": sys.stdin.read() if input == "-" else input,
        "kind": kind,
        "executor": executor,
        "team": team,
        "files": _read_files(file or []),
        "labels": dict(map(_pair, label or [])),
        "limits": {"max_cost_usd": max_cost, "max_steps": max_steps, "timeout_s": timeout},
    }
    remote = Remote()
    task = remote.post("/v1/tasks", {name: value for name, value in request.items() if value is not None})
    say(task["id"], "dim")
    try:
        for event in remote.events(task["id"]):
            if line := describe_event(event):
                say(f"  {line}", "dim")
        task = remote.get(f"/v1/tasks/{task['id']}")
    except KeyboardInterrupt:
        task = remote.post(f"/v1/tasks/{task['id']}/cancel")
    show_result(task, as_json)
    if patch:
        repos.save_patch(remote, task["id"], patch, repo)
    raise typer.Exit(int(task["status"] != "succeeded"))


def show_result(task: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(task)
        return
    if task["output"] is not None:
        print_text(task["output"])
    if task["error"]:
        say(task["error"], "red")
    say(describe_ending(task), "bold")


def _read_files(paths: list[Path]) -> dict[str, str]:
    """A file under the current folder keeps its path, and any other only its name."""
    files = {}
    for path in paths:
        name = path.name if path.is_absolute() or ".." in path.parts else path.as_posix()
        if name in files:
            raise SetupError(f"Two files would both be called {name}. Rename one.")
        try:
            files[name] = path.read_bytes().decode()
        except (OSError, UnicodeError) as error:
            raise SetupError(f"{path} cannot be read as UTF-8 text: {error}") from None
    return files


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise typer.BadParameter(f"{text!r} is not KEY=VALUE")
    return key, value
