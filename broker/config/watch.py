"""Notices when the files that a broker runs from have changed."""

import os
from collections.abc import Iterator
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
    files = [str(path)]
    if config.policies.is_file():
        files += [str(config.policies), str(config.policies.with_name("model.conf"))]
    for folder in (config.policies, config.folder):
        files += islice(_files(folder, skipped), MAX_FILES)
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
        if getattr(old, setting, None) != getattr(new, setting, None):
            raise SetupError(f"{setting} cannot change while the broker runs. Change it back, or restart the broker.")


def _files(root: Path, skipped: set[Path]) -> Iterator[str]:
    for folder, folders, names in os.walk(root.resolve()):
        kept = (name for name in folders if name[0] != "." and name not in ("node_modules", "__pycache__"))
        folders[:] = sorted(name for name in kept if Path(folder, name) not in skipped)
        yield from (os.path.join(folder, n) for n in sorted(names) if n[0] != "." and not n.endswith(_OUTPUTS))
