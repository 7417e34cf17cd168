"""What `broker doctor` checks. Nothing here costs money."""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from broker.config import Config
from broker.config.oidc import OidcConfig
from broker.config.operations import ClusterConfig, StorageConfig
from broker.config.screen import ScreenConfig
from broker.config.tools import ConnectorConfig
from broker.config.workspaces import EnvironmentConfig
from broker.errors import BrokerError, SetupError, needs_extra, suggest
from broker.executor import ProcessError
from broker.identity import keys
from broker.identity.oidc import OidcProvider
from broker.ops import policy_check
from broker.ops.cloud_check import try_deployment
from broker.ops.discovery import Discovery
from broker.ops.reload import load_runtime
from broker.plugins import ToolError
from broker.providers.deployments import Deployment
from broker.routing import health, probes
from broker.runtime import Runtime
from broker.sandbox import backends
from broker.sandbox.interface import ProcessSpec
from broker.sandbox.process import confine, run_script
from broker.store import check_integrity, write_once
from broker.tools import connector_oauth
from broker.tools.connectors import Connector
from broker.util.redaction import redact

Status = Literal["ok", "warning", "failed"]


class Finding(NamedTuple):
    """One row of the report."""

    check: str
    status: Status
    detail: str


def findings(path: Path) -> Iterator[Finding]:
    try:
        runtime = load_runtime(path)
    except SetupError as error:
        yield Finding("config and policy", "failed", str(error))
        return
    config, policy = runtime.config, runtime.policy
    yield Finding("config", "ok", str(path))
    yield Finding("policy", "ok", f"{len(policy.rules)} rules, version {policy.version}")
    yield from (Finding("policy", "warning", warning) for warning in policy_check.warnings(policy, config))
    yield from _store(runtime)
    if config.cluster:
        yield (temporal := _attempt("temporal", partial(_use_temporal, config.cluster)))
        if temporal.status == "ok":
            yield asyncio.run(_fairness(config.cluster))
        if config.cluster.storage:
            yield _attempt("bucket", partial(_use_bucket, config.cluster.storage))
    if config.oidc:
        yield _attempt("oidc", partial(_use_oidc, config.oidc))
    yield from _sandbox(config)
    if config.screen:
        yield asyncio.run(_screen(config, config.screen))
    for name in config.providers:
        yield from _provider(runtime, name)
    for name, connector in config.connectors.items():
        left_out: dict[str, str] = {}
        yield _attempt(f"connector {name}", partial(_use_connector, name, connector, config.folder, left_out))
        for tool, reason in left_out.items():
            yield Finding(f"tool {name}.{tool}", "warning", redact(f"It is left out, since {reason}."))
    yield from _executors(runtime)


def _executors(runtime: Runtime) -> Iterator[Finding]:
    """A failed attempt is only a warning, since its task may have been at fault."""
    try:
        failing = write_once(runtime.config, health.failing)
    except (BrokerError, SetupError, OSError):
        failing = {}  # The store's own row says why.
    for name, executor in runtime.executors.items():
        check = f"executor {name}"
        traits = ", ".join(trait for trait in ("metered", "gated", "resumable") if getattr(executor.guarantees, trait))
        if problem := executor.problem or asyncio.run(probes.probe(runtime.config, executor)):
            yield Finding(check, "failed", problem)
        elif row := failing.get(name):
            yield Finding(check, "warning", f"Its latest attempt failed, in {row['task_id']}. {row['error']}".strip())
        else:
            yield Finding(check, "ok", traits or "flat cost")


def _attempt(check: str, use: Callable[[], str]) -> Finding:
    try:
        return Finding(check, "ok", use())
    except (BrokerError, SetupError, ProcessError, OSError) as error:
        return Finding(check, "failed", redact(str(error)))


def _store(runtime: Runtime) -> Iterator[Finding]:
    config = runtime.config
    try:
        check_integrity(config)
        usable = [key for key in write_once(config, keys.listing) if key["status"] == "active"]
    except (BrokerError, SetupError, OSError) as error:
        yield Finding("store", "failed", str(error))
        return
    yield Finding("store", "ok", "PostgreSQL" if config.database else str(config.data_dir))
    if usable:
        yield Finding("keys", "ok", f"{len(usable)} in use")
    else:
        yield Finding("keys", "warning", "Run `broker keys create app`.")


def _sandbox(config: Config) -> Iterator[Finding]:
    """A broker can do without one, unless its config asks for one."""
    if (problem := backends.problem(config)) and not (config.sandbox.backend or config.sandbox.container_settings):
        yield Finding("sandbox", "warning", problem)
    else:
        yield _attempt("sandbox", partial(_use_sandbox, config, EnvironmentConfig()))
    for name, environment in config.environments.items():
        if environment.image:
            yield _attempt(f"environment {name}", partial(_use_sandbox, config, environment))


def _use_sandbox(config: Config, environment: EnvironmentConfig) -> str:
    """Under `data_dir`, since an engine in a virtual machine may not be able to mount that."""
    image, env, mounts = environment.image, environment.env, environment.mounts
    backend = backends.choose(config, image)
    with tempfile.TemporaryDirectory(dir=config.data_dir) as scratch:
        (workspace := Path(scratch, "workspace")).mkdir()
        spec = ProcessSpec(["bash", "-c", ": > written"], workspace, Path(scratch), image=image, env=env, mounts=mounts)
        asyncio.run(run_script(confine(config, spec), "A trial command"))
        if not (workspace / "written").exists():
            raise SetupError(f"What a process writes does not reach {config.data_dir}. Share it with the engine.")
    return f"{backend.describe(config)} works" + (f" with {image}" if image else "")


async def _screen(config: Config, settings: ScreenConfig) -> Finding:
    """It has no network, and opens the browser and each program once."""
    from broker.screen.display import open_display

    try:
        with tempfile.TemporaryDirectory(dir=config.data_dir) as scratch:
            async with open_display(config, settings, Path(scratch), {}) as display:
                await display.browse("about:blank")
                for command in settings.programs.values():
                    await display.launch(command)
                await display.frame()
    except (ProcessError, ToolError, OSError) as error:
        return Finding("screen", "failed", redact(str(error)))
    if not display.has_browser_sandbox:
        detail = "It works, but Chromium runs without its own sandbox, since the screen's allows no user namespaces."
        return Finding("screen", "warning", detail)
    if config.cluster and not config.cluster.node_url:
        return Finding("screen", "warning", "Set cluster.node_url, or other nodes cannot show this one's screens.")
    return Finding("screen", "ok", f"{', '.join(['Chromium', *settings.programs])} opened")


def _provider(runtime: Runtime, name: str) -> Iterator[Finding]:
    """The provider in each of its formats, and then its models."""
    provider = runtime.config.providers[name]
    models = [model for model in runtime.models.all_deployments() if model.provider_name == name]
    if provider.cloud:
        yield from _cloud(name, models)
        return
    endpoint = runtime.models.endpoints[name]
    key = endpoint.key
    servers = [Discovery(api, endpoint.base_url, key, endpoint.headers, endpoint.query) for api in provider.api]

    def use() -> str:
        for server in servers:
            server.check_calls(models[0].info.provider_name if models else "none")
        return f"serves {' and '.join(provider.api)}{', and takes the key' if key else ''}"

    yield (reached := _attempt(f"provider {name}", use))
    for model in models:
        check = _check_of(model)
        try:
            is_reached = reached.status == "ok"
            yield Finding(check, *(_model(model, servers[0]) if is_reached else ("warning", "Its provider failed.")))
        except SetupError as error:
            yield Finding(check, "failed", str(error))


def _cloud(name: str, models: list[Deployment]) -> Iterator[Finding]:
    def use(model: Deployment) -> str:
        try_deployment(model)
        return _price_of(model)

    tried = [_attempt(_check_of(model), partial(use, model)) for model in models]
    if not tried:
        yield Finding(f"provider {name}", "warning", "No model uses it, so it was not tried.")
    elif any(finding.status == "ok" for finding in tried):
        yield Finding(f"provider {name}", "ok", "takes the credentials")
    else:
        yield Finding(f"provider {name}", "failed", "None of its models could be called.")
    yield from tried


def _check_of(model: Deployment) -> str:
    return f"model {model.info.name}" + (f" at {model.provider_name}" if model.config.deployments else "")


def _price_of(model: Deployment) -> str:
    rates = model.price.rates(0, {}).in_usd
    return f"${rates['input']} in and ${rates['output']} out for a million tokens"


def _model(model: Deployment, server: Discovery) -> tuple[Status, str]:
    info, place = model.info, f"models.{model.info.name}"
    # Azure lists the models that could be deployed, and is called by the names of deployments.
    if server.models is None or ".azure.com" in model.endpoint.base_url:
        return (
            "warning",
            f"Its provider does not list it, so only `broker doctor --live` can find {info.provider_name}.",
        )
    served = server.find(info.provider_name)
    if served is None:
        hint = suggest(info.provider_name, server.models)
        return "failed", f"Its provider has no model {info.provider_name!r}. Correct {place}.name. {hint}"
    if served.is_retired:
        return "failed", f"{info.provider_name} has been shut down. Give {place}.name a current model."
    size = server.context_tokens(served)
    if size and size < info.context_tokens:
        fix = f"Its context is {size} tokens, not {info.context_tokens}. Set {place}.context_tokens to that."
        return ("failed", f"{fix} Ollama silently cuts a longer input.") if server.is_ollama else ("warning", fix)
    if served.retires_on:
        return "warning", f"{info.provider_name} will be shut down on {served.retires_on}. Change {place}.name by then."
    return "ok", _price_of(model)


def _use_connector(name: str, config: ConnectorConfig, folder: Path, left_out: dict[str, str]) -> str:
    """Adds to `left_out` the tools that cannot be used."""
    if config.oauth:
        issuer = asyncio.run(connector_oauth.discover(name, str(config.url))).metadata["issuer"]
        return f"each person connects at {issuer}"

    async def list_tools() -> Connector:
        connector = Connector(name, config, folder)
        try:
            await connector.ready()
        finally:
            await connector.close()
        return connector

    connector = asyncio.run(list_tools())
    left_out |= connector.left_out
    if f"connectors.{name}." in connector.failure:
        raise SetupError(connector.failure)  # It names the setting already.
    if connector.failure:
        settings = "command and env" if config.command else "url and headers"
        raise SetupError(f"Its tools cannot be listed ({connector.failure}). Check its {settings}.")
    if not connector.tools:
        raise SetupError(f"It has no tools, or none that connectors.{name}.tools names.")
    return "1 tool" if len(connector.tools) == 1 else f"{len(connector.tools)} tools"


def _use_temporal(cluster: ClusterConfig) -> str:
    with needs_extra("cluster", "`cluster`"):
        from broker.tasks.dispatch.temporal import connect
    asyncio.run(connect(cluster))
    return f"{cluster.temporal} serves the namespace {cluster.namespace}"


async def _fairness(cluster: ClusterConfig) -> Finding:
    from temporalio.service import RPCError

    from broker.tasks.dispatch.temporal import connect, fairness

    try:
        if await fairness.is_on(await connect(cluster), cluster):
            return Finding("fairness", "ok", "Teams take turns in Temporal's queues")
    except (RPCError, SetupError) as error:
        return Finding("fairness", "warning", redact(f"Temporal's fairness could not be tried ({error})."))
    fix = "Set its dynamic config matching.enableFairness to true."
    return Finding("fairness", "warning", f"Temporal's fairness is off, so one team's burst makes others wait. {fix}")


def _use_bucket(storage: StorageConfig) -> str:
    with needs_extra("cluster", "`cluster.storage`"):
        from broker.workspaces.bucket import S3Bucket
    S3Bucket(storage).check()
    return f"{storage.url} can be written, read, listed and cleared"


def _use_oidc(config: OidcConfig) -> str:
    return f"signing keys at {config.issuer}: {asyncio.run(OidcProvider(config).count_keys())}"
