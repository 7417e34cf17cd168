"""Outcomes, playbooks, executors, routes, schedules and memory."""

from typing import Annotated

import typer

from broker.cli.connection import connect, route
from broker.cli.options import AsJson
from broker.cli.output import print_or_say, print_table

app = typer.Typer()
memory = typer.Typer()
app.add_typer(memory, name="memory")


@app.command()
def outcomes(
    by: Annotated[str, typer.Option(help="Any of kind, executor, model and team.")] = "kind,executor",
    start: Annotated[str | None, typer.Option("--from", metavar="DATE")] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="DATE")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what succeeds, and what a success costs."""
    rows = list(connect().items("/v1/outcomes", by=by, **{"from": start, "to": end}))
    figures = ("attempts", "verified", "success_rate", "cost_per_success_usd", "failed_cost_usd", "mean_duration_s")
    estimates = ["cost_usd", "estimated_usd"] if any(float(row["estimated_usd"]) for row in rows) else []
    shown = rows if as_json else [row | {"cheapest": "yes" if row["cheapest"] else ""} for row in rows]
    pulls = ["pull_requests", "merged", "cost_per_merged_usd"] if any(row["pull_requests"] for row in rows) else []
    print_table(
        shown, (*(name.strip() for name in by.split(",")), *figures, *pulls, *estimates, "cheapest"), as_json=as_json
    )


@app.command()
def playbooks(as_json: AsJson = False) -> None:
    """List the playbooks. Run one with `broker run --kind KIND --field NAME=VALUE`."""
    rows = list(connect().items("/v1/playbooks"))
    shown = rows if as_json else [row | {"fields": ", ".join(row["fields"])} for row in rows]
    print_table(shown, ("kind", "version", "fields", "description"), as_json=as_json)


@app.command()
def executors(as_json: AsJson = False) -> None:
    """List the executors, with their health."""
    columns: tuple[str, ...] = ("name", "adapter", "model", "health", "running", "problem", "problem_seen_at")
    columns += ("last_worked_at", "last_failed_at", "last_error")
    print_table(list(connect().items("/v1/executors")), columns, as_json=as_json)


@app.command()
def schedules(as_json: AsJson = False) -> None:
    """List the schedules."""
    columns = ("name", "cron", "principal", "kind", "next_at", "last_at", "last_task_id", "last_status", "last_error")
    print_table(list(connect().items("/v1/schedules")), columns, as_json=as_json)


@memory.callback(invoke_without_command=True)
def list_memories(context: typer.Context, as_json: AsJson = False) -> None:
    """List or delete what agents have remembered."""
    if context.invoked_subcommand is None:
        print_table(list(connect().items("/v1/memories")), ("id", "team", "text", "reason"), as_json=as_json)


@memory.command()
def delete(memory_id: str, as_json: AsJson = False) -> None:
    """Delete a memory."""
    connect().request("DELETE", route("memories", memory_id))
    print_or_say({"id": memory_id, "deleted": True}, as_json, f"Deleted {memory_id}.")
