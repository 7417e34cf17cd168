"""The configured executors. Every adapter, ours too, is found through the `broker.adapters` entry points."""

from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points

from pydantic import ValidationError

from broker.config import Config, require
from broker.errors import SetupError, describe, suggest
from broker.executor import Adapter, Guarantees, Json
from broker.sandbox import backends
from broker.util.money import to_nano

# A CLI agent takes 150 to 750 MB.
MAX_RUNNING_SANDBOXED = 16


@dataclass(frozen=True)
class Executor:
    """One entry under `executors:`, with its adapter loaded."""

    name: str
    adapter_name: str
    adapter: Adapter
    guarantees: Guarantees
    problem: str | None
    """Why it cannot take work on this machine."""
    max_running: int | None

    @cached_property
    def facts(self) -> Json:
        traits = {"gated": self.guarantees.gated, "metered": self.guarantees.metered}
        return {"name": self.name, "adapter": self.adapter_name, **traits}

    @property
    def can_see_secrets(self) -> bool:
        """A process has its environment, and a remote agent its headers. The loop sees only masked results."""
        return not self.guarantees.replayable

    @cached_property
    def flat_cost(self) -> int | None:
        return None if self.adapter.cost_usd is None else to_nano(self.adapter.cost_usd)


def adapter_class(name: str) -> type[Adapter]:
    installed = entry_points(group="broker.adapters")
    if name not in installed.names:
        raise SetupError(f"No adapter {name!r} is installed. {suggest(name, installed.names)}")
    found: type[Adapter] = installed[name].load()
    return found


def load_executors(config: Config) -> dict[str, Executor]:
    executors = {}
    for name, entry in config.executors.items():
        try:
            adapter = adapter_class(entry.adapter).model_validate(entry.model_extra, context={"folder": config.folder})
            _check(config, f"executors.{name}", adapter)
        except ValidationError as error:
            raise SetupError(describe(error, "executors", name)) from None
        except ValueError as error:
            raise SetupError(str(error)) from None
        max_running = entry.max_running or (MAX_RUNNING_SANDBOXED if adapter.guarantees.sandboxed else None)
        problem = _problem(config, adapter)
        executors[name] = Executor(name, entry.adapter, adapter, adapter.guarantees, problem, max_running)
    return executors


def _check(config: Config, place: str, adapter: Adapter) -> None:
    if not adapter.guarantees.metered and adapter.cost_usd is None:
        raise ValueError(f"{place}.cost_usd: the meter cannot see this executor's spend. Give its cost for each task.")
    if adapter.model:
        require(f"{place}.model", adapter.model, config.models)
    elif adapter.apis:
        raise ValueError(f"{place}.model: name a model.")


def _problem(config: Config, adapter: Adapter) -> str | None:
    if missing := [mount for mount in adapter.mounts if not mount.exists()]:
        return f"Its mount {missing[0].name!r} does not exist. Correct `mounts`."
    return (backends.problem(config) if adapter.guarantees.sandboxed else None) or adapter.problem()
