"""`broker run`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import uuid4

import typer

from broker.cli import inputs
from broker.cli.connection import connect, route
from broker.cli.following import INTERRUPTED, exit_code, follow, show_result
from broker.cli.options import AsJson, Since
from broker.cli.output import print_json, print_table, say
from broker.errors import SetupError

app = typer.Typer()

Several = list[str] | None


def _option(panel: str, help: str, metavar: str | None = None, *names: str, dir_okay: bool = True) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, dir_okay=dir_okay)


@app.command()
def run(
    input: Annotated[str | None, typer.Argument(help="What to do, or - for stdin. A playbook needs none.")] = None,
    kind: Annotated[str | None, _option("Task", "A playbook, or any name that routes and policy know.")] = None,
    field: Annotated[Several, _option("Task", "A playbook's field. NAME=@FILE reads a file.", "NAME=VALUE")] = None,
    executor: Annotated[str | None, _option("Task", "Default: the route for the kind.")] = None,
    model: Annotated[str | None, _option("Task", "Default: the playbook's or the executor's.")] = None,
    mode: Annotated[Literal["agent", "read_only", "ask"] | None, _option("Task", "Which tools it has.")] = None,
    follows: Annotated[str | None, _option("Task", "An ended task to go on from.", "ID")] = None,
    request: Annotated[str | None, _option("Task", "Any request as JSON, a file or -. Options add to it.")] = None,
    file: Annotated[list[Path] | None, _option("Workspace", "A file for it.", None, "--file", "-f")] = None,
    repo: Annotated[str | None, _option("Workspace", "A folder to upload, or a git URL to clone.")] = None,
    ref: Annotated[str | None, _option("Workspace", "The branch, tag or commit to clone.")] = None,
    environment: Annotated[str | None, _option("Workspace", "One of the config's environments.")] = None,
    read_only: Annotated[Several, _option("Workspace", "What the agent cannot change.", "GLOB")] = None,
    hidden: Annotated[Several, _option("Workspace", "What the agent cannot see.", "GLOB")] = None,
    patch: Annotated[Path | None, _option("Workspace", "Where to save the changes.", dir_okay=False)] = None,
    pr: Annotated[bool, _option("Workspace", "Open a pull request with the checked change.", None, "--pr")] = False,
    since: Since = "task",
    check: Annotated[Several, _option("Checks", "It must pass on the result.", "COMMAND")] = None,
    file_exists: Annotated[Several, _option("Checks", "A file that the task must leave.", "PATH")] = None,
    unchanged: Annotated[Several, _option("Checks", "Files that it must leave alone.", "GLOB")] = None,
    contains: Annotated[Several, _option("Checks", "Text that the answer must have.")] = None,
    json_schema: Annotated[str | None, _option("Checks", "A schema for the answer, as JSON or a file.")] = None,
    rubric: Annotated[Several, _option("Checks", "A model judges the answer by it.")] = None,
    repairs: Annotated[int | None, _option("Checks", "How often a failed check goes back to the agent.")] = None,
    team: Annotated[str | None, _option("Authority", "For a caller in several teams.")] = None,
    on_behalf_of: Annotated[str | None, _option("Authority", "The task gets what both may do.", "PRINCIPAL")] = None,
    data: Annotated[Several, _option("Authority", "A class of data in the request.", "CLASS")] = None,
    label: Annotated[Several, _option("Authority", "For budgets and reports.", "KEY=VALUE")] = None,
    max_cost: Annotated[str | None, _option("Authority", "The most that it may cost.", "USD")] = None,
    max_steps: Annotated[int | None, _option("Authority", "The most model calls.")] = None,
    timeout: Annotated[float | None, _option("Authority", "Waits are left out.", "SECONDS")] = None,
    idempotency_key: Annotated[str | None, typer.Option(help="Running it again with this key joins it.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show where it would go, and run nothing.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Print its id and leave it running.")] = False,
    unattended: Annotated[bool, typer.Option("--unattended", help="Exit with 3 if it waits for a person.")] = False,
    live: Annotated[bool | None, typer.Option(help="Show text as it is written. Default: on a terminal.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a task: progress on stderr, then the answer on stdout. Ctrl-C cancels it."""
    from broker.cli import repos

    if patch and detach:
        raise typer.BadParameter("--patch has to wait for the task. With --detach, use `broker tasks patch` later")
    if patch and not patch.parent.is_dir():
        raise SetupError(f"There is no folder {patch.parent} for the patch.")
    if [input, request, json_schema, *(text.partition("=@")[2] for text in field or ())].count("-") > 1:
        raise typer.BadParameter("only one of the arguments can read stdin")
    workspace = {"ref": ref, "environment": environment, "read_only": read_only, "hidden": hidden}
    if pr and not follows and "://" not in (repo or ""):
        source = repos.pushed_commit(Path(repo or "."))
    else:
        source = repos.source(repo, hidden or []) if repo else {}
    singles = {"command": check, "file_exists": file_exists, "contains": contains, "rubric": rubric}
    checks: list[dict[str, Any]] = [{name: value} for name, values in singles.items() for value in values or ()]
    checks += [{"unchanged": unchanged}] if unchanged else []
    checks += [{"json_schema": inputs.read_object(json_schema)}] if json_schema else []
    options = {
        "input": input and inputs.text_or_stdin(input),
        "kind": kind,
        "fields": inputs.fields(field),
        "executor": executor,
        "model": model,
        "mode": mode,
        "follows": follows,
        "files": inputs.workspace_files(file),
        "workspace": workspace | source,
        "deliver": "pull_request" if pr else None,
        "checks": checks,
        "repairs": repairs,
        "team": team,
        "on_behalf_of": on_behalf_of,
        "data": data,
        "labels": inputs.pairs(label),
        "limits": {"max_cost_usd": max_cost, "max_steps": max_steps, "timeout_s": timeout},
        "stream": (sys.stderr.isatty() or None) if live is None else live,
    }
    body, client = _laid_over(inputs.read_object(request) if request else {}, options), connect()
    if dry_run:
        _show_route(client.post("/v1/routes/preview", body), as_json)
        return
    task = client.request("POST", "/v1/tasks", body, {"Idempotency-Key": idempotency_key or uuid4().hex})
    if detach:
        print_json(task) if as_json else print(task["id"])
        return
    say(task["id"], "dim")
    try:
        follow(client, task["id"], stop_at_wait=unattended)
    except KeyboardInterrupt:
        show_result(client.post(route("tasks", task["id"], "cancel")), as_json)
        raise typer.Exit(INTERRUPTED) from None
    show_result(task := client.get(route("tasks", task["id"])), as_json)
    if patch:
        repos.save_patch(task["id"], patch, None if repos.is_cloned(body) else repo or ".", since=since)
    raise typer.Exit(exit_code(task))


def _laid_over(base: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Objects are merged and lists are joined, so that an option never drops one of the request's checks or limits."""
    merged = dict(base)
    for name, value in options.items():
        earlier = base.get(name)
        if isinstance(value, dict):
            value = _laid_over(earlier if isinstance(earlier, dict) else {}, value)
        elif isinstance(value, list) and isinstance(earlier, list):
            value = earlier + value
        if value not in (None, [], {}):
            merged[name] = value
    return merged


def _show_route(preview: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(preview)
    else:
        print_table(preview["route"], ("executor", "verdict", "reason"))
        if preview["typical_cost_usd"]:
            say(f"An attempt of this kind has cost ${preview['typical_cost_usd']} on average.")
        if preview["needs_approval"]:
            say("It would wait for an approval first.", "yellow")
    if not any(step["verdict"] == "chosen" for step in preview["route"]):
        raise typer.Exit(1)
