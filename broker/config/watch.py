"""Notices when the files that a broker runs from have changed."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from broker.config import Config
from broker.errors import SetupError

MAX_FILES = 5000
NEEDS_RESTART = ("data_dir", "database", "cluster")
_READ_WHOLE = (".csv", ".conf", ".yaml", ".yml", ".json", ".md")
_OUTPUTS = (".log", ".out", ".db", ".db-wal", ".db-shm", ".lock", ".pyc")

Snapshot = dict[str, tuple[int, ...]]


def snapshot(path: Path, config: Config) -> Snapshot:
    """Looks at each file, and reads none. Polling also sees a change on a shared volume, which sends no events."""
    skipped = {config.data_dir.resolve(), (config.data_dir / "workspaces").resolve()}
    files, policies = [str(path)], config.policies_as_given
    if policies.is_file():
        files += [str(policies), str(config.policies.with_name("model.conf"))]

    def is_skipped(folder: Path) -> bool:
        return folder in skipped or folder.name in ("node_modules", "__pycache__")

    for folder in (policies, config.folder):
        inputs = (file for file in visible_files(folder.resolve(), is_skipped) if not file.endswith(_OUTPUTS))
        files += islice(inputs, MAX_FILES)
    found: Snapshot = {}
    for file in files:
        with suppress(OSError):
            stat = os.stat(file)
            found[file] = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return found


def is_settled(earlier: Snapshot, later: Snapshot) -> bool:
    """An editor may be halfway through saving, and half a policy lacks the other half's denials."""
    return not any(file.lower().endswith(_READ_WHOLE) for file, _ in earlier.items() ^ later.items())


def check_reloadable(old: Config, new: Config) -> None:
    for setting in NEEDS_RESTART:
        if getattr(old, setting) != getattr(new, setting):
            raise SetupError(f"{setting} cannot change while the broker runs. Change it back, or restart the broker.")


def visible_files(root: Path, is_skipped: Callable[[Path], bool] = lambda folder: False) -> Iterator[str]:
    """All but hidden ones. A link to a folder is followed, unless it leads back to one that was seen, or above."""
    seen = {root.resolve(), *root.resolve().parents}
    for folder, folders, names in os.walk(root, followlinks=True):
        real = {Path(folder, name).resolve(): name for name in sorted(folders) if name[0] != "."}
        folders[:] = [name for path, name in real.items() if path not in seen and not is_skipped(path)]
        seen.update(real)
        yield from (os.path.join(folder, name) for name in sorted(names) if name[0] != ".")
