"""Credentials that a cloud's own library fetches and renews. Those libraries block, and are slow to import."""

import asyncio
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Generic, TypeVar

from broker.errors import needs_extra
from broker.providers.endpoints import CredentialsError

# Each library renews its credentials minutes before they expire, so an answer this old is still good.
REUSE_S = 30
FETCH_TIMEOUT_S = 30

T = TypeVar("T")


def require_library(module: str, extra: str) -> None:
    """Fails at start-up, without the cost of importing it."""
    with needs_extra(extra, "A cloud provider with no api_key"):
        if find_spec(module) is None:
            raise ImportError(f"No module named {module!r}")


class Renewed(Generic[T]):
    """Asks a library for its current credentials, on a thread, and once for all the calls that need them."""

    def __init__(self, fetch: Callable[[], T]) -> None:
        self._fetch = fetch
        self._fetching: asyncio.Future[T] | None = None
        self._started_at = 0.0

    async def get(self) -> T:
        fetching = self._fetching
        # The wall clock, since credentials also age while the machine sleeps.
        if fetching is None or (fetching.done() and (fetching.exception() or time.time() - self._started_at > REUSE_S)):
            fetching = self._fetching = asyncio.ensure_future(asyncio.to_thread(self._fetch))
            self._started_at = time.time()
        if not fetching.done() and not (await asyncio.wait([fetching], timeout=FETCH_TIMEOUT_S))[0]:
            raise CredentialsError(f"none came in {FETCH_TIMEOUT_S} s")
        if error := fetching.exception():
            raise CredentialsError(str(error)) from error
        return fetching.result()
