"""`broker doctor`."""

import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar
from urllib.parse import urlsplit

import typer

from broker.cli.options import DEFAULT_CONFIG, AsJson, ConfigFile
from broker.cli.output import print_table
from broker.errors import BrokerError, SetupError, needs_extra, suggest

if TYPE_CHECKING:
    from broker.config.oidc import OidcConfig
    from broker.config.operations import ClusterConfig, StorageConfig

T = TypeVar("T")

app = typer.Typer()

CONNECT_TIMEOUT_S = 5
EXECUTOR_HELP = "Run the conformance suite on this one, with a scripted model. A remote agent is sent one real task."


@app.command()
def doctor(
    config: ConfigFile = DEFAULT_CONFIG,
    executor: Annotated[str | None, typer.Option(help=EXECUTOR_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Check the config, the policy, the stores, the sandbox, and each provider and executor. It spends nothing."""
    findings = _conformance(config, executor) if executor else _findings(config)
    rows = [dict(zip(("check", "status", "detail"), finding, strict=True)) for finding in findings]
    print_table(rows, ("check", "status", "detail"), as_json=as_json)
    raise typer.Exit(int(any(row["status"] == "failed" for row in rows)))


def _findings(path: Path) -> Iterator[tuple[str, str, str]]:
    from broker.identity import keys
    from broker.ops import policy_check
    from broker.ops.reload import load_runtime
    from broker.sandbox import bubblewrap
    from broker.store import check_integrity, write_once

    try:
        setup = load_runtime(path)
    except SetupError as error:
        yield "config and policy", "failed", str(error)
        return
    yield "config", "ok", str(path)
    yield "policy", "ok", f"{len(setup.policy.rules)} rules, version {setup.policy.version}"
    yield from (("policy", "warning", warning) for warning in policy_check.warnings(setup.policy, setup.config))
    try:
        check_integrity(setup.config)
        usable = [key for key in write_once(setup.config, keys.listing) if key["status"] == "active"]
        yield "store", "ok", "PostgreSQL" if setup.config.database else str(setup.config.data_dir)
        yield (
            ("keys", "ok", f"{len(usable)} in use") if usable else ("keys", "warning", "Run `broker keys create app`.")
        )
    except (BrokerError, SetupError, OSError) as error:
        yield "store", "failed", str(error)
    if cluster := setup.config.cluster:
        yield "temporal", *_attempt(_use_temporal, cluster)
        if cluster.storage:
            yield "bucket", *_attempt(_use_bucket, cluster.storage)
    if setup.config.oidc:
        yield "oidc", *_attempt(_use_oidc, setup.config.oidc)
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
        api = next(api for api in model.info.apis if api in (executor.adapter.apis or model.info.apis))
        options = {"api": api, "model": model.info.provider_name}
    for finding in examine(entry, folder=config.folder, **options):
        yield finding.claim, "failed" if finding.fault else "ok", finding.fault or ""


def _attempt(use: Callable[[T], str], settings: T) -> tuple[str, str]:
    from broker.util.redaction import redact

    try:
        return "ok", use(settings)
    except (BrokerError, SetupError) as error:
        return "failed", redact(str(error))


def _use_temporal(cluster: "ClusterConfig") -> str:
    import asyncio

    with needs_extra("cluster", "`cluster`"):
        from broker.tasks.dispatch.temporal import connect
    asyncio.run(connect(cluster))
    return f"{cluster.temporal} serves the namespace {cluster.namespace}"


def _use_bucket(storage: "StorageConfig") -> str:
    with needs_extra("cluster", "`cluster.storage`"):
        from broker.workspaces.bucket import S3Bucket
    S3Bucket(storage).check()
    return f"{storage.url} can be written, read, listed and cleared"


def _use_oidc(config: "OidcConfig") -> str:
    import asyncio

    from broker.identity.oidc import OidcProvider

    return f"signing keys at {config.issuer}: {asyncio.run(OidcProvider(config).count_keys())}"


def _reach(base_url: str) -> tuple[str, str]:
    from broker.config.proxies import proxy_for

    url = urlsplit(proxy_for(base_url) or base_url)
    try:
        port = url.port or (443 if url.scheme == "https" else 80)
        socket.create_connection((url.hostname, port), CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        return "failed", f"{url.hostname} cannot be reached ({error}). Check base_url and the network."
    return "ok", f"{url.hostname} takes connections"
