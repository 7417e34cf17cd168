"""Workers, nodes, backups and erasure."""

import asyncio
from pathlib import Path
from typing import Annotated, Literal

import typer

from broker.cli import inputs
from broker.cli.connection import connect, operator, route
from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_json, print_or_say, print_table, say
from broker.errors import SetupError

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="DIR")]


@app.command()
def worker(
    executors: Annotated[str | None, typer.Option(help="Names with commas between. Default: all.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For probes, metrics and remote agents.")] = 0,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
) -> None:
    """Work on a cluster's tasks, for all executors or for some."""
    from broker import server

    names = None if executors is None else [name.strip() for name in executors.split(",")]
    server.serve(config, host, port, log_level, executors=names, needs_cluster=True)


@app.command()
def nodes(as_json: AsJson = False) -> None:
    """List the nodes with their config versions and executors, and say how they differ."""
    found = connect().get("/v1/nodes")
    if as_json:
        print_json(found)
        return
    rows = [node | {"executors": ", ".join(node["executors"])} for node in found["items"]]
    print_table(rows, ("name", "status", "config_version", "release", "executors", "seen_at"))
    for warning in found["warnings"]:
        say(f"Warning: {warning}")


@app.command()
def backup(folder: Folder, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Copy the database and workspaces to a new folder. The broker may be running."""
    from broker.config.load import load_config
    from broker.ops import backup

    made = asyncio.run(backup.back_up(load_config(config, needs_secrets=False), folder))
    print_or_say(made, as_json, f"Backed up {made['tasks']} tasks and {made['ledger_rows']} ledger rows to {folder}.")


@app.command()
def restore(folder: Folder, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Load a backup into an empty installation. Unfinished tasks wait for `broker resume`."""
    from broker.config.load import load_config
    from broker.ops import backup

    made = asyncio.run(backup.restore(load_config(config), folder, operator()))
    text = f"Restored {made['tasks']} tasks and {made['ledger_rows']} ledger rows."
    if held := made["waiting_for_operator"]:
        text += f" {held} unfinished tasks wait: check what each did after the backup, then resume or cancel it."
    print_or_say(made, as_json, text)


@app.command()
def move_to_postgres(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Move the SQLite database in data_dir to the config's `database`. Stop the broker first."""
    from broker.config.load import load_config
    from broker.ops import backup

    made = asyncio.run(backup.move(load_config(config)))
    moved = f"Moved {made['tasks']} tasks and {made['ledger_rows']} ledger rows."
    print_or_say(made, as_json, f"{moved} Delete {made['old_file']} once all is well.")


@app.command()
def resume(task_ids: list[str], as_json: AsJson = False) -> None:
    """Let tasks that were restored from a backup go on."""
    client = connect()
    resumed = [client.post(route("tasks", task_id, "resume")) for task_id in task_ids]
    print_or_say(resumed, as_json, f"Resumed {len(resumed)} tasks.")


@app.command()
def erase(
    task_id: Annotated[str | None, typer.Argument()] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A task must have them all.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Erase the arguments of its calls.")] = None,
    calls_of: Annotated[
        str | None, typer.Option(metavar="PRINCIPAL", help="The same for all its calls outside tasks.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Erase the payloads and files of a task, or of all tasks with a label. The ledger stays."""
    labels = inputs.pairs(label)
    done = connect().post("/v1/erasures", {"task": task_id, "labels": labels, "session": session, "calls_of": calls_of})
    of_calls = "Erased the calls." if done["erased"] else f"Nothing is stored of any call by {calls_of}."
    print_or_say(done, as_json, of_calls if session or calls_of else f"Erased {len(done['erased'])} tasks.")
    if done["unfinished"]:
        raise SetupError(f"These have not ended. Cancel them, then erase again: {' '.join(done['unfinished'])}")
