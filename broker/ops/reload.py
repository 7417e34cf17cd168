"""Reads the config and policy files, and puts edits in force or says loudly why not."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from broker.config import Config, watch
from broker.config.load import load_config
from broker.errors import BrokerError, SetupError
from broker.ledger.budgets import Budgets
from broker.notifications import notify
from broker.ops import editing, policy_check, versions
from broker.policy.conditions import expression
from broker.policy.load import load_policy
from broker.providers.deployments import load_models
from broker.routing.executors import load_executors
from broker.runtime import Runtime, RuntimeRef
from broker.sandbox import backends
from broker.store import Store
from broker.tasks.playbooks import load_playbooks
from broker.telemetry import metrics
from broker.tools.skills import load_skills
from broker.util import clock, lanes
from broker.util.redaction import redact

log = logging.getLogger(__name__)

POLL_S = 0.5


def load_runtime(path: Path) -> Runtime:
    """Raises `SetupError`."""
    config = load_config(path)
    backends.check_config(config)
    _check_triggers(config)
    return Runtime(
        path=path,
        files=watch.snapshot(path, config),
        loaded_ms=clock.now_ms(),
        config=config,
        policy=load_policy(config.policies),
        budgets=Budgets(config.budgets),
        models=load_models(config),
        executors=load_executors(config),
        playbooks=load_playbooks(config),
        skills=load_skills(config.folder / "skills"),
    )


def _check_triggers(config: Config) -> None:
    for name, trigger in config.triggers.items():
        texts = {"when": trigger.when, "input": trigger.input, **{f"fields.{k}": v for k, v in trigger.fields.items()}}
        for place, text in texts.items():
            try:
                if text:
                    expression(text)
            except ValueError as error:
                raise SetupError(f"triggers.{name}.{place}: {error}") from None


class Reloader:
    """Watches the files, and swaps the runtime. `listeners` are for the parts that keep connections or queues."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, listeners: Sequence[Callable[[Runtime], None]]) -> None:
        self._store, self._runtime_ref, self._listeners = store, runtime_ref, listeners
        self._path, self._tried = runtime_ref.current.path, runtime_ref.current.files
        self._turn = asyncio.Lock()
        self._noted: Runtime | None = None

    async def keep_current(self) -> None:
        lanes.enter("reloading the files")
        metrics.reload_failing.set(0)
        last, checked = self._tried, None
        while True:
            await asyncio.sleep(POLL_S)
            try:
                if checked is not self._runtime_ref.current.policy:
                    checked = self._runtime_ref.current.policy
                    await self._warn()
                async with self._turn:
                    earlier, last = last, await self._look()
                    if last != self._tried and watch.is_settled(earlier, last):
                        await self._reload(last)
                    await self.note_version()
            except Exception:
                log.exception("the config and policy files could not be watched")

    async def note_version(self, author: str | None = None, note: str = "") -> None:
        """Stores what is in force, if it is new. At start-up, that catches edits made while the broker was stopped."""
        if (runtime := self._runtime_ref.current) is not self._noted:
            if found := await self._store.report(versions.changes, runtime):
                await self._store.write(versions.record, found, author, note)
            self._noted = runtime

    async def save(self, edit: Callable[[Runtime], editing.Contents], author: str, note: str = "") -> None:
        """Writes the files that `edit` gives and puts them in force, or changes nothing. Raises `BrokerError`."""
        # A caller who hangs up must not leave the files written and their version unrecorded.
        await asyncio.shield(self._save(edit, author, note))

    async def _save(self, edit: Callable[[Runtime], editing.Contents], author: str, note: str) -> None:
        async with self._turn:
            # An edit on disk that has not been seen yet is not this author's.
            if (files := await self._look()) != self._tried:
                await self._reload(files)
            await self.note_version()
            try:
                runtime = await asyncio.to_thread(self._write_and_load, edit)
            except OSError as error:
                raise BrokerError(409, "read_only", f"The files cannot be written ({error.strerror}).") from None
            except SetupError as error:
                detail = f"Nothing was saved, since the files would not load. {redact(str(error))}"
                raise BrokerError(409, "files_not_in_force", detail) from None
            self._put_in_force(runtime, runtime.files)
            await self.note_version(author, note)

    def _write_and_load(self, edit: Callable[[Runtime], editing.Contents]) -> Runtime:
        contents = edit(current := self._runtime_ref.current)
        for path in contents:
            if reason := editing.why_read_only(current.config, path.parent):
                raise BrokerError(409, "read_only", f"{reason} Change them where they are kept.")
        undo = editing.write(contents)
        try:
            return self._load()
        except Exception:
            editing.write(undo)
            raise

    async def _reload(self, files: watch.Snapshot) -> None:
        try:
            runtime = await asyncio.to_thread(self._load)
        except Exception as error:
            self._tried = files
            self._refuse(error)
            return
        if watch.is_settled(files, await self._look()):
            self._put_in_force(runtime, files)

    def _load(self) -> Runtime:
        runtime = load_runtime(self._path)
        watch.check_reloadable(self._runtime_ref.current.config, runtime.config)
        # A new back end is tried here, or the first task would do that on the event loop.
        backends.probe(runtime.config)
        return runtime

    def _put_in_force(self, runtime: Runtime, files: watch.Snapshot) -> None:
        self._tried = files
        self._runtime_ref.current, self._runtime_ref.reload_error = runtime, None
        for listener in self._listeners:
            listener(runtime)
        metrics.reload_failing.set(0)
        metrics.reloads.labels("loaded").inc()
        log.info("config and policy reloaded", extra={"policy": runtime.policy.version})

    def _refuse(self, error: Exception) -> None:
        runtime_ref, expected = self._runtime_ref, isinstance(error, SetupError)
        reason = redact(str(error) if expected else f"{type(error).__name__}: {error}")
        log.error(
            "an edit was refused, and the last good version stays", extra={"error": reason}, exc_info=not expected
        )
        metrics.reload_failing.set(1)
        metrics.reloads.labels("refused").inc()
        if reason != runtime_ref.reload_error:
            self._store.write_behind(notify, runtime_ref, "reload.failed", {"error": reason})
        runtime_ref.reload_error = reason

    async def _look(self) -> watch.Snapshot:
        return await asyncio.to_thread(watch.snapshot, self._path, self._runtime_ref.current.config)

    async def _warn(self) -> None:
        for warning in await asyncio.to_thread(
            policy_check.warnings, self._runtime_ref.current.policy, self._runtime_ref.current.config
        ):
            log.warning("a policy rule may be wrong", extra={"warning": warning})
