"""`broker doctor`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_table
from broker.errors import SetupError, suggest

app = typer.Typer()

EXECUTOR_HELP = "Run the conformance suite on this one, with a scripted model. A remote agent is sent one real task."
LIVE_HELP = "Also give each model two small real tasks. That costs a few cents, and is not in the ledger."


@app.command()
def doctor(
    config: ConfigFile = DEFAULT_CONFIG,
    executor: Annotated[str | None, typer.Option(help=EXECUTOR_HELP)] = None,
    live: Annotated[bool, typer.Option("--live", help=LIVE_HELP)] = False,
    as_json: AsJson = False,
) -> None:
    """Check the config, policy, stores and sandbox, and each provider, model, connector and executor."""
    if executor and live:
        raise typer.BadParameter("--executor uses a scripted model, so run --live by itself.")
    findings = _conformance(config, executor) if executor else _findings(config, live)
    rows = [dict(zip(("check", "status", "detail"), finding, strict=True)) for finding in findings]
    print_table(rows, ("check", "status", "detail"), as_json=as_json)
    raise typer.Exit(int(any(row["status"] == "failed" for row in rows)))


def _findings(path: Path, live: bool) -> Iterator[tuple[str, str, str]]:
    from broker.config.load import load_config
    from broker.ops.doctor import findings

    # What connectors log is in the table, with its details.
    logging.getLogger("broker.tools").addHandler(logging.NullHandler())
    statuses = {}
    for finding in findings(path):
        statuses[finding.check] = finding.status
        yield finding
    if live and "config" in statuses:
        from broker.testing.live import try_model

        config = load_config(path)
        for name, model in config.models.items():
            checks = [f"model {name}", *(f"provider {entry.provider}" for entry in model.served_by)]
            # The trial is a conversation, which a model for embeddings cannot hold.
            if "failed" not in map(statuses.get, checks) and "embed" not in (model.name or name):
                yield from try_model(config, name)


def _conformance(path: Path, name: str) -> Iterator[tuple[str, str, str]]:
    from broker.ops.reload import load_runtime
    from broker.testing.conformance import examine

    setup = load_runtime(path)
    if name not in setup.executors:
        raise SetupError(f"There is no executor {name!r}. {suggest(name, setup.executors)}")
    executor, config = setup.executors[name], setup.config
    if executor.problem:
        yield "is installed", "failed", executor.problem
        return
    entry = config.executors[name].model_dump(mode="json", exclude_unset=True)
    entry["mounts"] = [str(mount) for mount in (*executor.adapter.mounts, *config.sandbox.mounts)]
    options: dict[str, str] = {}
    # An agent's tools, and so its ways past the gate, depend on the model that it believes it has.
    if model := setup.models.get(executor.adapter.model or ""):
        api = next((api for api in model.info.apis if api in (executor.adapter.apis or ())), model.info.apis[0])
        options = {"api": api, "model": model.info.provider_name}
    sandbox = config.sandbox.model_dump(include={"backend", "engine", "image", "runtime"})
    for finding in examine(entry, folder=config.folder, sandbox=sandbox, **options):
        yield finding.claim, "failed" if finding.fault else "ok", finding.fault or ""
