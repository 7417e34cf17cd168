"""GitHub, Gitea and Forgejo, behind the one interface in `base`."""

from broker.config import Config
from broker.config.integrations import ForgeConfig
from broker.errors import BrokerError
from broker.forges.base import Forge
from broker.forges.gitea import Gitea
from broker.forges.github import GitHub

# A forge keeps tokens, so it lasts for as long as its settings stay the same.
_known: dict[str, Forge] = {}


def named(config: Config, name: str) -> Forge:
    if (settings := config.forges.get(name)) is None:
        raise BrokerError(404, "no_such_forge", f"The config has no forge {name[:100]!r}.")
    if name not in _known or _known[name].config != settings:
        _known[name] = _kind(settings)(name, settings)
    return _known[name]


def hosting(config: Config, url: str) -> tuple[Forge, str] | None:
    """The forge that has the repository at this address, and its `OWNER/NAME`."""
    found = ((name, settings.repo_of(url)) for name, settings in config.forges.items())
    return next(((named(config, name), repo) for name, repo in found if repo), None)


def _kind(settings: ForgeConfig) -> type[Forge]:
    return GitHub if settings.type == "github" else Gitea
