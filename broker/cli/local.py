"""Reading the store itself, with or without a running server."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from broker.config.load import load_config
from broker.errors import SetupError
from broker.store import open_store

T = TypeVar("T")


def report(path: Path, unit: Callable[..., T], *args: Any) -> T:
    config = load_config(path, needs_secrets=False)
    # Opening would make an empty one, whose books are always intact.
    if not (config.database or (config.data_dir / "broker.db").exists()):
        raise SetupError(f"There is no database in {config.data_dir}. Check --config.")

    async def read() -> T:
        store = await open_store(config)
        try:
            return await store.report(unit, *args)
        finally:
            await store.close()

    return asyncio.run(read())
