"""Where relative paths start from when the config file is a symbolic link."""

from pathlib import Path
from typing import Any

from broker.config import Config
from broker.errors import SetupError


def starting_folder(path: Path, policies: Path) -> Path:
    """The link's own folder, unless it is a shortcut to an installation, which has its policies beside the target."""
    own, target = path.parent.resolve(), path.resolve().parent
    # Kubernetes keeps a volume's files in a folder such as `..2027_01_04`, which it deletes at the next update.
    is_passing = any(part.startswith("..") for part in target.parts)
    return target if not is_passing and (target / policies).exists() else own


def keep_installed(config: Config, policies: Path, data_dir: Path) -> dict[str, Any]:
    """The settings that have to point beside the link's target, since that is where an installation has its files."""
    found = {}
    if not config.policies.exists() and (config.real_folder / policies).exists():
        found["policies"] = (config.real_folder / policies).resolve()
    beside_target = (config.real_folder / data_dir).resolve()
    if beside_target != config.data_dir and _holds_data(beside_target):
        if _holds_data(config.data_dir):
            places = f"{config.data_dir} and {beside_target}"
            raise SetupError(f"data_dir: {places} both hold a broker's data. Give the whole path of the one to use.")
        found["data_dir"] = beside_target
    return found


def _holds_data(folder: Path) -> bool:
    return (folder / "broker.db").exists() or (folder / "workspaces").exists()
