"""Puts edited config and policy files in force, or says loudly why not."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from broker.config import watch
from broker.errors import SetupError
from broker.ledger import audit
from broker.live import Live
from broker.notifications import notify
from broker.ops import policy_check
from broker.store import Store
from broker.telemetry import metrics
from broker.util.redaction import redact

log = logging.getLogger(__name__)

POLL_S = 0.5

Prepare = Callable[[], Callable[[], None]]
"""Reads and checks every file, off the event loop. Returns the step that puts them in force."""


class Reloader:
    def __init__(self, store: Store, live: Live, path: Path, loaded: watch.Snapshot, prepare: Prepare) -> None:
        self._store, self._live, self._path, self._prepare = store, live, path, prepare
        self._tried = loaded

    async def keep_current(self) -> None:
        metrics.reload_failing.set(0)
        last, checked = self._tried, None
        while True:
            await asyncio.sleep(POLL_S)
            try:
                if checked is not self._live.policy:
                    checked = self._live.policy
                    await self._warn()
                earlier, last = last, await self._look()
                if last != self._tried and watch.is_settled(earlier, last):
                    await self._reload(last)
            except Exception:
                log.exception("the config and policy files could not be watched")

    async def _reload(self, files: watch.Snapshot) -> None:
        try:
            put_in_force = await asyncio.to_thread(self._prepare)
        except Exception as error:
            self._tried = files
            self._refuse(error)
            return
        if watch.is_settled(files, await self._look()):
            self._tried = files
            put_in_force()
            version = self._live.policy.version
            metrics.reload_failing.set(0)
            metrics.reloads.labels("loaded").inc()
            log.info("config and policy reloaded", extra={"policy": version})
            self._store.write_behind(audit.record_admin, "local:files", "policy.reload", version, {})

    def _refuse(self, error: Exception) -> None:
        live, expected = self._live, isinstance(error, SetupError)
        reason = redact(str(error) if expected else f"{type(error).__name__}: {error}")
        log.error(
            "an edit was refused, and the last good version stays", extra={"error": reason}, exc_info=not expected
        )
        metrics.reload_failing.set(1)
        metrics.reloads.labels("refused").inc()
        if reason != live.reload_error:
            self._store.write_behind(notify, live, "reload.failed", {"error": reason})
        live.reload_error = reason

    async def _look(self) -> watch.Snapshot:
        return await asyncio.to_thread(watch.snapshot, self._path, self._live.config)

    async def _warn(self) -> None:
        for warning in await asyncio.to_thread(policy_check.warnings, self._live.policy, self._live.config):
            log.warning("a policy rule may be wrong", extra={"warning": warning})
