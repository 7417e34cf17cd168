"""A task's workspace: checked at admission, and where its processes run."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath

from broker.config import Config
from broker.config.workspaces import EnvironmentConfig
from broker.errors import BrokerError, suggest
from broker.executor import ProcessError
from broker.outbound import parse_url, permitted_addresses, refusal
from broker.sandbox import backends, proxy
from broker.sandbox.backends import Sandboxes
from broker.sandbox.interface import ProcessSpec, ProtocolFactory
from broker.sandbox.process import Confined, confine
from broker.schemas.tasks import TaskRequest
from broker.scope import CallScope
from broker.store import Store
from broker.tasks.state import Touched
from broker.workspaces import baseline
from broker.workspaces.tree import PathError, Tree, in_git, relative_path
from broker.workspaces.workspace import FEW_FILES, Workspace

NO_ENVIRONMENT = EnvironmentConfig()


async def check_request(scope: CallScope, request: TaskRequest) -> None:
    """Refuses at once what could only fail later. Raises `BrokerError`."""
    if len(request.files) > FEW_FILES:
        await asyncio.to_thread(_check_files, list(request.files))
    else:
        _check_files(list(request.files))
    if source := request.workspace:
        _clean_paths("workspace", [*source.read_only, *source.hidden])
        config = scope.runtime.config
        image = environment_named(config, source.environment).image
        # In a cluster, the node that takes the request need not be one that runs it.
        if image and not config.cluster and (problem := backends.problem(config, image)):
            raise BrokerError(503, "sandbox_unavailable", f"Environment {source.environment!r} has an image. {problem}")
        if source.git:
            url = parse_url(source.git)
            host = {"name": (url.raw_host or "").rstrip("."), "port": url.port, "private": False}
            deciding = scope.decide("connect", f"host/{host['name']}", host=host)
            if not deciding.allowed:
                raise refusal(scope, deciding)


@asynccontextmanager
async def confine_task(
    store: Store,
    scope: CallScope,
    workspace: Workspace,
    argv: Sequence[str],
    *,
    home: Path | None = None,
    env: Mapping[str, str] | None = None,
    mounts: Sequence[Path] = (),
    listeners: Mapping[int, ProtocolFactory] | None = None,
    masked: Sequence[str] = (),
    files: Mapping[str, str] | None = None,
    staged: Tree | None = None,
    reached: set[tuple[str, int]] | None = None,
    sandboxes: Sandboxes | None = None,
) -> AsyncIterator[Confined]:
    """Starts a process in a workspace, or a copy of one, with the task's environment, path rules and network.

    `staged` is for the setup command, which runs there before the rules apply. `reached` gains the hosts that it
    connects to.
    """
    config = scope.runtime.config
    environment = environment_named(config, workspace.source.get("environment"))
    read_only: list[str] = []
    try:
        workspace.write_out()
        if workspace.read_only and not staged:
            read_only = await asyncio.to_thread(baseline.read_only_paths, workspace)
    except PathError as error:
        raise ProcessError(str(error)) from None

    async def permit(host: str, port: int) -> Sequence[str]:
        addresses = await permitted_addresses(store, scope, host, port)
        if reached is not None:
            reached.add((host, port))
        # The broker cannot tell a download from an upload.
        if scope.writer and not staged and not scope.writer.task.state.changed_outside:
            await scope.writer.write(Touched(outside=True), is_intent=True)
        return addresses

    online = environment.network == "always" or (environment.network == "setup" and staged is not None)
    with proxy.Proxy(permit) as way_out:
        spec = ProcessSpec(
            argv,
            (staged or workspace).root,
            workspace.scratch,
            image=environment.image,
            home=home,
            env={**(proxy.ENVIRONMENT if online else {}), **environment.env, **(env or {})},
            mounts=[*environment.mounts, *mounts],
            listeners={**({proxy.PORT: way_out.protocol} if online else {}), **(listeners or {})},
            read_only=read_only,
            masked=masked,
            files=files or {},
        )
        async with confine(config, spec, sandboxes) as process:
            process.refusals = way_out.refusals
            yield process


def environment_named(config: Config, name: str | None) -> EnvironmentConfig:
    if name and name not in config.environments:
        detail = f"There is no environment {name!r}. {suggest(name, config.environments)}"
        raise BrokerError(422, "unknown_environment", detail)
    return config.environments[name] if name else NO_ENVIRONMENT


def _check_files(given: Sequence[str]) -> None:
    paths = _clean_paths("files", given)
    folders = {str(folder) for path in paths if "/" in path for folder in PurePosixPath(path).parents}
    if len(paths) < len(given) or paths & {".", *folders}:
        raise BrokerError(422, "invalid_path", "files: two paths name the same file, or one names a folder.")
    if any(map(in_git, paths)):
        raise BrokerError(422, "invalid_path", "files: leave out .git, or give the repository as workspace.git.")


def _clean_paths(place: str, paths: Sequence[str]) -> set[str]:
    try:
        return {relative_path(path) for path in paths}
    except PathError as error:
        raise BrokerError(422, "invalid_path", f"{place}: {error}") from None
