"""The running broker that `BROKER_URL` and `BROKER_KEY` name, or `broker login`."""

import getpass
import os
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from broker.cli.options import DEFAULT_CONFIG
from broker.errors import SetupError

if TYPE_CHECKING:
    from broker.client import Client

MAX_PAGE = 1000


def connect() -> "Client":
    from broker.client import Client  # Slow to import, and `broker --help` has no need of it.

    return Client()


def first_items(path: str, count: int, /, **query: Any) -> list[Any]:
    return list(islice(connect().items(path, **query | {"limit": min(count, MAX_PAGE)}), count))


def operator() -> str:
    """Whom the audit log names for a command that works on the store itself."""
    return f"local:{getpass.getuser()}"


def is_remote(config: Path) -> bool:
    """Whether a command that can read the store itself should ask a server instead."""
    from broker.laptop.credentials import saved

    return config == DEFAULT_CONFIG and not config.exists() and bool(os.getenv("BROKER_KEY") or saved())


def route(collection: str, *names: str) -> str:
    from broker.client.operations import segment

    return "/".join((f"/v1/{collection}", *map(segment, names)))


def download(path: str, output: Path | None, /, **query: Any) -> None:
    """To a file, or else to stdout."""
    if output is None:
        for chunk in connect().chunks(path, **query):
            sys.stdout.buffer.write(chunk)
        return
    try:
        connect().save(path, output, **query)
    except OSError as error:
        raise SetupError(f"{output} cannot be written ({error.strerror}). Give another path for {path}.") from None
