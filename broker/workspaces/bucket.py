"""S3-compatible storage. Every call blocks, and raises `StoreUnavailable`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import IO, Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from broker.config.operations import StorageConfig
from broker.errors import SetupError
from broker.store.db import StoreUnavailable
from broker.util.ids import new_id


class S3Bucket:
    """A `Bucket` on any S3-compatible store."""

    def __init__(self, config: StorageConfig) -> None:
        settings: Any = config.model_dump(exclude={"url"}, exclude_none=True)
        if config.secret_access_key:
            settings["secret_access_key"] = config.secret_access_key.get_secret_value()
        self._store = S3Store.from_url(
            config.url,
            config=settings,
            client_options={"allow_http": True, "timeout": timedelta(minutes=10)},
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=20)},
        )

    def put(self, key: str, content: IO[bytes] | bytes) -> None:
        with _outages():
            self._store.put(key, content)

    def get(self, key: str) -> Iterator[bytes]:
        with _outages():
            yield from map(bytes, self._store.get(key).stream())

    def remove(self, prefix: str) -> None:
        with _outages():
            for page in self._store.list(prefix, chunk_size=1000):
                self._store.delete([found["path"] for found in page])

    def check(self) -> None:
        """Tries all that a node does. Raises `SetupError`."""
        prefix = new_id("check")
        try:
            self.put(f"{prefix}/probe", b"probe")
            b"".join(self.get(f"{prefix}/probe"))
            self.remove(prefix)
        except (StoreUnavailable, OSError) as error:
            cause = str(getattr(error, "cause", error)).partition("\n")[0].partition(": <")[0]
            raise SetupError(f"The bucket cannot be used ({cause}). Check cluster.storage.") from None


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        raise StoreUnavailable(error) from error
