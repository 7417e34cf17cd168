"""The same operations, blocking. Over a transport that never suspends, a coroutine finishes in one step."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx2

from broker.client.operations import AsyncClient

P = ParamSpec("P")
T = TypeVar("T")


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._response.iter_raw():
            yield chunk

    async def aclose(self) -> None:
        self._response.close()


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self) -> None:
        self._http = httpx2.Client()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = self._http.send(request, stream=True)
        return httpx2.Response(response.status_code, headers=response.headers, stream=_Body(response))

    async def aclose(self) -> None:
        self._http.close()


class _NeverSuspending(AsyncClient):
    async def _pause(self, seconds: float) -> None:
        time.sleep(seconds)


def _finish(step: Coroutine[Any, Any, T]) -> T:
    try:
        step.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("A blocking operation awaited something that needs an event loop.")


def _call(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _finish(method(client._operations, *args, **kwargs))

    return call


def _each(
    method: Callable[Concatenate[AsyncClient, P], AsyncGenerator[T]],
) -> Callable[Concatenate["Client", P], Generator[T, None, None]]:
    @wraps(method)
    def each(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        items = method(client._operations, *args, **kwargs)
        try:
            while True:
                yield _finish(items.asend(None))
        except StopAsyncIteration:
            return
        finally:
            _finish(items.aclose())

    return each


class Client:
    """Takes what `AsyncClient` takes, and has the same methods. Threads may share one."""

    def __init__(self, url: str | None = None, key: str | None = None, *, patience_s: float = 60) -> None:
        self._operations = _NeverSuspending(url, key, patience_s=patience_s, transport=_Transport())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _call(AsyncClient.close)
    request = _call(AsyncClient.request)
    get = _call(AsyncClient.get)
    post = _call(AsyncClient.post)
    items = _each(AsyncClient.items)
    chunks = _each(AsyncClient.chunks)
    save = _call(AsyncClient.save)
    submit = _call(AsyncClient.submit)
    run = _call(AsyncClient.run)
    task = _call(AsyncClient.task)
    wait = _call(AsyncClient.wait)
    stream = _each(AsyncClient.stream)
    tasks = _each(AsyncClient.tasks)
    cancel = _call(AsyncClient.cancel)
    tell = _call(AsyncClient.tell)
    feedback = _call(AsyncClient.feedback)
    approvals = _each(AsyncClient.approvals)
    approve = _call(AsyncClient.approve)
    deny = _call(AsyncClient.deny)
    files = _call(AsyncClient.files)
    download = _call(AsyncClient.download)
    patch = _call(AsyncClient.patch)
    spend = _call(AsyncClient.spend)
