"""Chooses a sandbox back end. Every one, ours too, is found through the `broker.sandboxes` entry points."""

from functools import cache
from importlib.metadata import entry_points

from broker.config import Config
from broker.errors import SetupError, suggest
from broker.executor import ProcessError
from broker.sandbox.interface import ProcessSpec, Sandbox

GROUP = "broker.sandboxes"
PREFERRED = ("bubblewrap", "container")


@cache
def sandbox_class(name: str) -> type[Sandbox]:
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        fix = "Install the broker's package again." if name in PREFERRED else suggest(name, installed.names)
        raise SetupError(f"No sandbox back end {name!r} is installed. {fix}")
    found: type[Sandbox] = installed[name].load()
    return found


def check_config(config: Config) -> None:
    """A setting that the back end would ignore is an error. Raises `SetupError`."""
    name = config.sandbox.backend
    if name and not sandbox_class(name).runs_images:
        places = [f"sandbox.{setting}" for setting in config.sandbox.container_settings]
        places += [f"environments.{key}.image" for key, each in config.environments.items() if each.image]
        places += ["screen.image"] if config.screen and config.screen.image else []
        if places:
            raise SetupError(f"{places[0]}: {name} runs no images. Remove it, or set sandbox.backend to container.")


def choose(config: Config, image: str | None = None) -> type[Sandbox]:
    """The one that the config names or implies, or else the first that works. Raises `ProcessError`."""
    settings, problems = config.sandbox, []
    named = settings.backend or ("container" if image or settings.container_settings else None)
    for name in [named] if named else PREFERRED:
        if not (fault := sandbox_class(name).problem(config)):
            return sandbox_class(name)
        problems.append(fault)
    raise ProcessError(" ".join(["There is no sandbox.", *problems]))


def problem(config: Config, image: str | None = None) -> str | None:
    """Why nothing can be confined on this machine. It blocks the first time."""
    try:
        choose(config, image)
    except ProcessError as error:
        return str(error)
    return None


def image_problem(config: Config) -> str | None:
    """Why the environments that name an image cannot be used on this machine. It blocks the first time."""
    image = next((each.image for each in config.environments.values() if each.image), None)
    return problem(config, image) if image else None


def probe(config: Config) -> None:
    """Call it on a thread, so that no later question blocks the event loop."""
    problem(config)
    image_problem(config)


class Sandboxes:
    """The back ends that one run has used, which may keep a container for its next command until this is closed."""

    def __init__(self) -> None:
        self._used: dict[type[Sandbox], Sandbox] = {}

    def get(self, config: Config, spec: ProcessSpec) -> Sandbox:
        backend = choose(config, spec.image)
        return self._used.setdefault(backend, backend())

    async def aclose(self) -> None:
        while self._used:
            await self._used.popitem()[1].close()
