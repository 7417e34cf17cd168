"""Reading the store itself, with or without a running server."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from broker.config.load import load_config
from broker.store import opened, require_database

T = TypeVar("T")


def report(path: Path, unit: Callable[..., T], *args: Any) -> T:
    config = load_config(path, needs_secrets=False)
    require_database(config)

    async def read() -> T:
        async with opened(config) as store:
            return await store.report(unit, *args)

    return asyncio.run(read())
