"""What a container can see, as arguments for `podman run` and `docker run`."""

import os
from collections.abc import Iterator
from pathlib import Path

from broker.config import Config
from broker.executor import HOME, WORKSPACE, ProcessError
from broker.sandbox.container import python
from broker.sandbox.container.engine import Engine
from broker.sandbox.disk import MEBIBYTE
from broker.sandbox.interface import THREADS_PER_PROCESS, ProcessSpec, private_folders
from broker.workspaces.tree import PathError, Tree, printable

# With its registry, since Podman has no default one.
DEFAULT_IMAGE = "docker.io/library/python:3.13"
LABEL = "harness-broker.sandbox"
SOURCE = Path(__file__).parents[3]
PROGRAM, OWN_PYTHON = "/run/broker/program", "/run/broker/python"
MODULES = ("broker/sandbox/linux.py", "broker/sandbox/container/relay.py")
NO_PYTHON = "The image has no python3. Run `broker install container`, which fetches one for such images."
ENTRYPOINT = f"""
for python in {OWN_PYTHON}/bin/python3 python3; do
  command -v $python >/dev/null && exec $python -BEsS {PROGRAM}/supervisor.py "$@"
done
echo '{NO_PYTHON}' >&2
exit 1
"""

_ISOLATION = (
    "--network none --hostname localhost --read-only --cap-drop ALL --security-opt no-new-privileges --init=false "
    # SELinux would otherwise need the mounts relabelled, which changes them for every other program.
    "--security-opt label=disable "
    # Its stdio carries prompts and credentials.
    "--log-driver none --no-healthcheck"
)
_PODMAN_ISOLATION = (
    "--read-only-tmpfs=false --image-volume ignore --systemd false --http-proxy=false "
    # It looks for these keys in the input even without a terminal, and the relay's frames may hold any bytes.
    "--detach-keys="
)
# Docker hands its client's proxies to a container, passwords included.
_PROXIES = [f"{scheme}_proxy" for scheme in ("http", "https", "ftp", "all", "no")]


def run_command(config: Config, engine: Engine, spec: ProcessSpec, staged: Path) -> list[str]:
    """Writes the files that it mounts to `staged`, whose name becomes the container's."""
    settings, (uid, gid) = config.sandbox, engine.user
    max_file_bytes = settings.max_file_mb * MEBIBYTE
    scratch = ["/tmp", *([] if spec.home else [HOME])]
    command = [engine.program, "run", "--rm", "--interactive", "--name", staged.name, "--label", LABEL]
    command += [*_ISOLATION.split(), "--user", f"{uid}:{gid}", "--workdir", WORKSPACE]
    if engine.is_podman:
        command += _PODMAN_ISOLATION.split()
    else:
        command += [f"--env={spelling}=" for name in _PROXIES for spelling in (name, name.upper())]
    if settings.runtime:
        command += ["--runtime", settings.runtime]
    if engine.limits_memory:
        command += ["--memory", f"{settings.max_memory_mb}m", "--memory-swap", f"{settings.max_memory_mb}m"]
    if engine.limits_processes:
        command += ["--pids-limit", str(settings.max_processes * THREADS_PER_PROCESS)]
    command += ["--shm-size", str(max_file_bytes)]
    command += [f"--tmpfs={folder}:rw,exec,mode=1777,size={max_file_bytes}" for folder in scratch]
    command += _mounts(config, engine, spec, staged)
    command += ["--entrypoint", "sh", spec.image or settings.image or DEFAULT_IMAGE, "-c", ENTRYPOINT, "sh"]
    return [*command, *map(str, (settings.max_processes, max_file_bytes, settings.max_cpus or 0)), "/dev/shm", *scratch]


def _mounts(config: Config, engine: Engine, spec: ProcessSpec, staged: Path) -> Iterator[str]:
    sources = {name: (SOURCE / name).read_text() for name in MODULES}
    Tree(staged / "program").fill({**sources, "supervisor.py": Path(__file__).with_name("supervisor.py").read_text()})
    yield _bind(staged / "program", PROGRAM)
    if python.is_installed():
        yield _bind(python.folder(), OWN_PYTHON)

    visible = sorted({*config.sandbox.mounts, *spec.mounts})
    yield from (_bind(path, str(path)) for path in visible)
    private = private_folders(config, visible)
    for number, folder in enumerate(private):
        cover = _like(folder, staged / f"private{number}")
        # Nothing can be made in a read-only mount, so the mounts under it need their places now.
        for mount in (*visible, *private):
            if mount.is_relative_to(folder):
                _like(mount, cover / mount.relative_to(folder))
        yield _bind(cover, str(folder))

    workspace = dict.fromkeys([".", *spec.above_read_only], True) | dict.fromkeys(spec.read_only, False)
    for path, is_writable in workspace.items():
        if path not in spec.masked:
            yield _bind(spec.workspace / path, str(Path(WORKSPACE, path)), is_writable=is_writable)
    for number, path in enumerate(spec.masked):
        yield _bind(_like(spec.workspace / path, staged / f"masked{number}"), f"{WORKSPACE}/{path}")

    if spec.home:
        yield _bind(spec.home, HOME, is_writable=True)
        _make_mount_points(spec.home, spec.files_in_home)
    uid, gid = engine.user
    # Some programs fail for a user who has no name.
    accounts = {"/etc/passwd": f"agent:x:{uid}:{gid}:agent:{HOME}:/bin/sh\n", "/etc/group": f"agent:x:{gid}:\n"}
    for number, (path, text) in enumerate({**accounts, **spec.files}.items()):
        (file := staged / f"file{number}").write_bytes(text.encode())
        yield _bind(file, path)


def _bind(source: Path, target: str, *, is_writable: bool = False) -> str:
    """The option is a row of CSV, and a file's name must not be able to add a field to it."""
    for path in (str(source), target):
        if not path.isprintable() or path != path.strip():
            raise ProcessError(f"{printable(path)!r} cannot be mounted in a container. Give it a plainer name.")
    fields = ["type=bind", f"source={source}", f"target={target}", *([] if is_writable else ["readonly"])]
    return "--mount=" + ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)


def _like(original: Path, empty: Path) -> Path:
    """Makes an empty file or folder, whichever the original is."""
    if os.path.isfile(original):
        empty.parent.mkdir(parents=True, exist_ok=True)
        empty.touch()
    else:
        empty.mkdir(parents=True, exist_ok=True)
    return empty


def _make_mount_points(home: Path, paths: list[str]) -> None:
    """The engine would make them as root, and the agent could then write nothing beside them."""
    try:
        Tree(home).fill(dict.fromkeys(paths, ""))
    except PathError as error:
        raise ProcessError(f"The agent's settings cannot be put in its HOME: {error}") from None
