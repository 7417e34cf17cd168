"""A task's workspace: checked at admission, laid out before an attempt, and where its processes run."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path, PurePosixPath

from pydantic import SecretStr

from broker import forges
from broker.config import Config
from broker.config.workspaces import EnvironmentConfig, GitCredential
from broker.errors import BrokerError, suggest
from broker.events import WorkspaceReady
from broker.executor import Json, ProcessError
from broker.outbound import parse_url, permitted_addresses, refusal
from broker.sandbox import backends, proxy
from broker.sandbox.backends import Sandboxes
from broker.sandbox.interface import ProcessSpec, ProtocolFactory
from broker.sandbox.process import Confined, confine, run_script
from broker.schemas.tasks import TaskRequest
from broker.scope import CallScope
from broker.store import Store
from broker.tasks.state import Touched
from broker.util.lanes import Pace
from broker.workspaces import baseline
from broker.workspaces.clone import clone
from broker.workspaces.tree import PathError, Tree, in_git, relative_path, unlock_tree
from broker.workspaces.uploads import uploaded_archive
from broker.workspaces.workspace import Workspace

# Up to this many files are written only when needed, and faster than a thread could be woken for them.
FEW_FILES = 8
NO_ENVIRONMENT = EnvironmentConfig()

_decoding = Pace()


async def check_request(scope: CallScope, request: TaskRequest) -> None:
    """Refuses at once what could only fail later. Raises `BrokerError`."""
    if len(request.files) > FEW_FILES:
        await asyncio.to_thread(_check_files, list(request.files))
    else:
        _check_files(list(request.files))
    if source := request.workspace:
        _clean_paths("workspace", [*source.read_only, *source.hidden])
        config = scope.runtime.config
        image = _environment(config, source.environment).image
        # In a cluster, the node that takes the request need not be one that runs it.
        if image and not config.cluster and (problem := backends.problem(config, image)):
            raise BrokerError(503, "sandbox_unavailable", f"Environment {source.environment!r} has an image. {problem}")
        if source.git:
            url = parse_url(source.git)
            host = {"name": (url.raw_host or "").rstrip("."), "port": url.port, "private": False}
            deciding = scope.decide("connect", f"host/{host['name']}", host=host)
            if not deciding.allowed:
                raise refusal(scope, deciding)


async def lay_out(store: Store, scope: CallScope, workspace: Workspace) -> None:
    """Call it while nothing has changed the workspace. Raises `ProcessError` and `BrokerError`."""
    try:
        if workspace.source:
            if not workspace.baseline.exists():
                await build(store, scope, workspace, workspace.source)
            await asyncio.to_thread(baseline.reset, workspace)
        elif len(workspace.given_files) > FEW_FILES or not workspace.is_unwritten:
            await asyncio.to_thread(workspace.fill, workspace.given_files)
    except PathError as error:
        raise ProcessError(str(error)) from None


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
    sandboxes: Sandboxes | None = None,
) -> AsyncIterator[Confined]:
    """Starts a process in a workspace, or a copy of one, with the task's environment, path rules and network.

    `staged` is for the setup command, which runs there before the rules apply.
    """
    config = scope.runtime.config
    environment = _environment(config, workspace.source.get("environment"))
    read_only: list[str] = []
    try:
        workspace.write_out()
        if workspace.read_only and not staged:
            read_only = await asyncio.to_thread(baseline.read_only_paths, workspace)
    except PathError as error:
        raise ProcessError(str(error)) from None

    async def permit(host: str, port: int) -> Sequence[str]:
        addresses = await permitted_addresses(store, scope, host, port)
        # The broker cannot tell a download from an upload.
        if scope.writer and not staged and not scope.writer.task.state.changed_outside:
            await scope.writer.write(Touched(outside=True), is_intent=True)
        return addresses

    online = environment.network == "always" or (environment.network == "setup" and staged is not None)
    with closing(proxy.Proxy(permit)) as way_out:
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


async def build(store: Store, scope: CallScope, workspace: Workspace, origin: Json) -> None:
    """Makes the baseline from a repository or an archive, and runs the environment's setup in it."""
    from broker.workspaces.archive import unpack  # Its formats are slow to import.

    config, source, ready = scope.runtime.config, workspace.source | origin, WorkspaceReady()
    with workspace.staging(workspace.baseline) as staged:
        if url := source.get("git"):
            permit = partial(permitted_addresses, store, scope)
            ready.commit = await clone(
                config, url, source.get("ref", "HEAD"), staged.root, await _credential(scope, url), permit
            )
        elif source.get("archive"):
            async with _decoding.turn():
                file = await store.report(uploaded_archive, workspace.task_id)
            if file is None:
                raise PathError("The task's archive is no longer stored. Submit it again.")
            with file:
                await _to_the_end(unpack, file, staged, config.sandbox)
        await _to_the_end(staged.fill, workspace.given_files)
        if setup := _environment(config, source.get("environment")).setup:
            confined = confine_task(store, scope, workspace, ["bash", "-ec", setup], staged=staged)
            await run_script(confined, f"The setup of environment {source['environment']!r}")
            await _to_the_end(unlock_tree, staged.root)
        await _to_the_end(baseline.strip_hidden, workspace, staged)
        # Before the baseline is in place, after which nothing would record its commit.
        if scope.writer:
            await scope.writer.write(ready)


async def _to_the_end(work: Callable[..., None], *arguments: object) -> None:
    """A thread cannot be cancelled, and its folder must not be removed under it."""
    thread = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        await asyncio.shield(thread)
    finally:
        await asyncio.wait([thread])


async def _credential(scope: CallScope, url: str) -> GitCredential | None:
    config = scope.runtime.config
    if usable := [each for each in config.git_credentials if each.covers(url) and scope.is_among(each.subjects)]:
        return max(usable, key=lambda credential: len(credential.url))
    forge, repo = forges.hosting(config, url) or (None, "")
    if forge is None or not scope.is_among(forge.config.subjects):
        return None
    token = SecretStr(await forge.token(repo, to_write=False))
    return GitCredential.model_construct(url=url, subjects=forge.config.subjects, token=token)


def _environment(config: Config, name: str | None) -> EnvironmentConfig:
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
