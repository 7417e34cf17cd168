"""`broker doctor`."""

import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import typer

from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_table
from broker.errors import BrokerError, SetupError

app = typer.Typer()

CONNECT_TIMEOUT_S = 5


@app.command()
def doctor(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Check the config, the policy, the store, the sandbox, and each provider and executor. It spends nothing."""
    rows = [dict(zip(("check", "status", "detail"), finding, strict=True)) for finding in _findings(config)]
    print_table(rows, ("check", "status", "detail"), as_json=as_json)
    raise typer.Exit(int(any(row["status"] == "failed" for row in rows)))


def _findings(path: Path) -> Iterator[tuple[str, str, str]]:
    from broker.app import Setup
    from broker.identity import keys
    from broker.sandbox import bubblewrap
    from broker.store import write_once

    try:
        setup = Setup.load(path)
    except SetupError as error:
        yield "config and policy", "failed", str(error)
        return
    yield "config", "ok", str(path)
    yield "policy", "ok", f"{len(setup.policy.rules)} rules, version {setup.policy.version}"
    try:
        usable = [key for key in write_once(setup.config, keys.listing) if not key["revoked_at"]]
        yield "store", "ok", str(setup.config.data_dir)
        yield (
            ("keys", "ok", f"{len(usable)} in use") if usable else ("keys", "warning", "Run `broker keys create app`.")
        )
    except (BrokerError, SetupError, OSError) as error:
        yield "store", "failed", str(error)
    problem = bubblewrap.problem()
    yield "sandbox", "warning" if problem else "ok", problem or "bubblewrap works"
    for name, provider in setup.config.providers.items():
        yield f"provider {name}", *_reach(provider.base_url)
    for name, model in setup.models.items():
        rates = model.price.rates(0, {}).in_usd
        yield f"model {name}", "ok", f"${rates['input']} in and ${rates['output']} out for a million tokens"
    for name, executor in setup.executors.items():
        traits = ", ".join(trait for trait in ("metered", "gated", "resumable") if getattr(executor.guarantees, trait))
        yield f"executor {name}", "failed" if executor.problem else "ok", executor.problem or traits or "flat cost"


def _reach(base_url: str) -> tuple[str, str]:
    url = urlsplit(base_url)
    try:
        port = url.port or (443 if url.scheme == "https" else 80)
        socket.create_connection((url.hostname, port), CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        return "failed", f"{url.hostname} cannot be reached ({error}). Check base_url and the network."
    return "ok", f"{url.hostname} takes connections"
