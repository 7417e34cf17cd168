"""Confines processes in containers, through Podman or Docker."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import ClassVar

from broker.config import Config
from broker.executor import ProcessError
from broker.sandbox.container import arguments, engine, python
from broker.sandbox.container.running import Container
from broker.sandbox.disk import MEBIBYTE
from broker.sandbox.interface import ProcessSpec, Sandbox, Started
from broker.sandbox.staging import Staging


class Containers(Sandbox):
    """Starting a container is slow, so one that has run a command is kept for the next that would see the same."""

    runs_images: ClassVar[bool] = True

    def __init__(self) -> None:
        self._idle: list[tuple[object, Container]] = []
        self._is_closed = False

    @classmethod
    def problem(cls, config: Config) -> str | None:
        found = engine.find(config.sandbox.engine)
        return found if isinstance(found, str) else None

    @classmethod
    def describe(cls, config: Config) -> str:
        runtime = f" with {config.sandbox.runtime}" if config.sandbox.runtime else ""
        return f"container ({engine.find(config.sandbox.engine)}{runtime})"

    @classmethod
    def install(cls) -> str:
        return python.install()

    @asynccontextmanager
    async def start(self, config: Config, spec: ProcessSpec) -> AsyncIterator[Started]:
        view = config.sandbox, replace(spec, argv=(), env={}, listeners={})
        container = self._take_idle(view) or _create(config, spec)
        try:
            await container.start(spec, config.sandbox.max_output_mb * MEBIBYTE)
            try:
                yield container
            finally:
                await container.clear()
        finally:
            if container.is_idle and not self._is_closed:
                self._idle.append((view, container))
            else:
                container.close()

    async def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop()[1].close()

    def _take_idle(self, view: object) -> Container | None:
        while self._idle:
            its_view, container = self._idle.pop()
            if its_view == view and container.is_idle:
                return container
            container.close()
        return None


def _create(config: Config, spec: ProcessSpec) -> Container:
    found = engine.find(config.sandbox.engine)
    if isinstance(found, str):
        raise ProcessError(found)
    # Podman's monitor leaves a file named `oom` in the folder that it was started in, even after the container's end.
    (working_folder := config.data_dir / "containers").mkdir(parents=True, exist_ok=True)
    staging = Staging(spec.scratch)
    try:
        return Container(arguments.run_command(config, found, spec, staging.folder), staging, working_folder)
    except BaseException:
        staging.remove()
        raise
