"""Backing up, restoring and moving an installation. A backup is a folder with a SQLite file, whatever the database."""

import os
import sqlite3
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from broker.config import Config
from broker.errors import SetupError
from broker.executor import Json
from broker.journal import tasks
from broker.ledger import audit, holds, verify
from broker.ledger.budgets import FOREVER_MS
from broker.schemas.tasks import ENDED
from broker.store import DATABASE_FILE, Db, opened, require_database
from broker.store.copying import copy_tables, open_file
from broker.util.ids import new_id
from broker.workspaces.copies import unshare
from broker.workspaces.snapshots import Snapshots
from broker.workspaces.storage import Storage
from broker.workspaces.tree import remove_tree
from broker.workspaces.workspace import Workspace

DATABASE, FILES = DATABASE_FILE, "files.tar"
FOLDERS = ("workspaces", "homes", "baselines")


async def back_up(config: Config, folder: Path) -> Json:
    """Servers may be running. The folder appears only once it is whole."""
    if folder.exists():
        raise SetupError(f"{folder} exists. Name a new folder for the backup.")
    require_database(config)
    draft = folder.with_name(f".{new_id(folder.name)}")

    def write_database(source: Db) -> Json:
        with closing(open_file(draft / DATABASE)) as target:
            summary = _summary(target, copy_tables(source, target))
            target.connection.commit()
        return summary

    try:
        draft.mkdir(mode=0o700, parents=True)
        async with opened(config) as store:
            summary = await store.report(write_database)
        present = [] if Storage(config).bucket else [name for name in FOLDERS if (config.data_dir / name).exists()]
        names: list[str | Path] = ["-C", config.data_dir, *present] if present else ["-T", os.devnull]
        # Status 1 says that a running task changed a file meanwhile.
        _tar(["-cf", draft.resolve() / FILES, *names], worst=1)
        with (draft / FILES).open("rb") as files:
            os.fsync(files.fileno())
        draft.rename(folder)
    except OSError as error:
        raise SetupError(f"The backup cannot be written to {folder} ({error.strerror}).") from None
    finally:
        remove_tree(draft)
    return summary


async def restore(config: Config, folder: Path, by: str) -> Json:
    if not ((folder / DATABASE).is_file() and (folder / FILES).is_file()):
        raise SetupError(f"{folder} is not a backup. Name a folder that `broker backup` made.")

    def finish(db: Db) -> Json:
        _tar(["-xf", (folder / FILES).resolve(), "--no-same-owner", "-C", config.data_dir])
        # A task that ended while the backup was made shares its files with others, and is about to write again.
        for root in list(config.data_dir.glob("workspaces/*")):
            if (row := tasks.find(db, root.name)) and row["status"] not in ENDED:
                unshare(root)
        # They may have gone on after the backup was made, and done things that the journal no longer knows of.
        held = tasks.hold_for_operator(db, "It was restored from a backup.")
        holds.abandon(db, expired_by_ms=FOREVER_MS)
        # A tick that was missed, as far as the backup knows, may have run since.
        db.run("DELETE FROM schedule_ticks")
        # A device's sign-in may have been ended since, and its refresh token replaced.
        db.run("DELETE FROM sign_ins WHERE client NOT IN ('console', 'link')")
        audit.record_admin(db, by, "restore", "store", {"waiting_for_operator": held})
        return {"waiting_for_operator": held}

    return await _load(config, folder / DATABASE, finish)


async def move(config: Config) -> Json:
    """From the SQLite file in data_dir to `database`. Nothing has run in between, so tasks simply go on."""
    path = config.data_dir / DATABASE
    if config.database is None or not path.exists():
        raise SetupError(f"This moves {path} to PostgreSQL. It needs that file, and `database` in the config.")
    async with opened(config.model_copy(update={"database": None})) as old:
        await old.join(alone=True)
        summary = await _load(config, path, lambda db: {})
    # Served again by mistake, it would repeat work that the new database has done since.
    kept = path.rename(path.with_name("moved-to-postgresql.db"))
    return summary | {"old_file": str(kept)}


def release(db: Db, task_id: str, by: str) -> bool:
    """Lets a restored task go on from where the backup has it."""
    if not tasks.release(db, task_id):
        return False
    audit.record_admin(db, by, "tasks.resume", task_id, {})
    return True


async def _load(config: Config, path: Path, finish: Callable[[Db], Json]) -> Json:
    uploaded: list[Workspace] = []

    def load(target: Db, source: Db) -> Json:
        target.be_patient()
        summary = _summary(target, copy_tables(source, target)) | finish(target)
        uploaded.extend(_upload_workspaces(target, Storage(config)))
        return summary

    try:
        with closing(open_file(path)) as source:
            if fault := verify.verify(source, with_balances=False).fault:
                raise SetupError(f"The ledger in {path} does not verify, and nothing was changed. {fault.problem}")
            async with opened(config) as store:
                await store.join(alone=True)
                summary = await store.write(load, source)
    except sqlite3.DatabaseError as error:
        raise SetupError(f"{path} cannot be read ({error}), and nothing was changed.") from None
    for workspace in uploaded:
        workspace.remove()
    return summary


def _upload_workspaces(db: Db, storage: Storage) -> Iterator[Workspace]:
    if storage.bucket:
        for folder in storage.data_dir.glob("workspaces/*"):
            if row := tasks.find(db, folder.name):
                workspace = Workspace(storage.data_dir, row["id"])
                tasks.set_snapshot(db, row, Snapshots(storage.bucket, workspace).save())
                yield workspace


def _summary(db: Db, counts: dict[str, int]) -> Json:
    return {"tasks": counts["tasks"], "ledger_rows": counts["ledger"], "head": verify.head(db)}


def _tar(arguments: list[str | Path], worst: int = 0) -> None:
    done = subprocess.run(["tar", *arguments], capture_output=True, text=True, errors="replace")
    if not 0 <= done.returncode <= worst:
        raise SetupError(f"The workspaces cannot be copied: {done.stderr[-500:].strip()}")
