"""A model provider on loopback that answers from a script and keeps its own bill."""

import asyncio
import socket
import threading
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Self

import orjson
import uvloop
from aiohttp import web

from broker.executor import Json
from broker.testing.dialects import DIALECTS, Dialect
from broker.testing.script import Asked, Script, Served, Turn, says
from broker.util.ids import new_id
from broker.util.jsontext import dumps

API_KEY = "made-up-provider-key"
ALWAYS_DONE = (says("Done."),)
BASE_PATHS = {"openai-chat": "/v1", "openai-responses": "/v1", "anthropic": "", "gemini": ""}
COUNTING_PATHS = ("/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1beta/models/{model}:countTokens")


class ScriptedProvider:
    """Use it as a context manager. `script` may be replaced at any time."""

    def __init__(self, script: Script = ALWAYS_DONE, *, keep_records: bool = True) -> None:
        self.script = script
        self.asked: list[Asked] = []
        self.served: list[Served] = []
        self.counted: list[Json] = []
        self._keep_records = keep_records
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        app = web.Application(client_max_size=2**27)
        app.add_routes([web.post(path, partial(self._answer, dialect)) for path, dialect in DIALECTS.items()])
        app.add_routes([web.post(path, self._count) for path in COUNTING_PATHS])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    def __enter__(self) -> Self:
        async def start() -> None:
            await self._runner.setup()
            await web.SockSite(self._runner, self._listener, backlog=4096).start()

        self._thread.start()
        asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def config(self, api: str) -> Json:
        """An entry for `providers:`."""
        return {"api": api, "base_url": self.url + BASE_PATHS[api], "api_key": API_KEY}

    async def _count(self, request: web.Request) -> web.Response:
        body = await request.read()
        self.counted.append(orjson.loads(body))
        field = "totalTokens" if request.path.startswith("/v1beta") else "input_tokens"
        return web.json_response({field: len(body) // 4})

    async def _answer(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        asked = dialect.read(orjson.loads(await request.read()), headers, request.path)
        turn = self.script(asked) if callable(self.script) else self.script[min(asked.step, len(self.script) - 1)]
        served = Served(new_id("req"), asked, turn, min(turn.output_tokens, asked.cap or turn.output_tokens))
        if self._keep_records:
            self.asked.append(asked)
            self.served += [served] if turn.status == 200 else []
        await _pause(turn)
        sent_headers = {"x-request-id": served.id, **turn.headers}
        if turn.status != 200:
            error = {"type": "error", "error": {"type": "scripted_error", "message": turn.text, "code": turn.status}}
            return web.json_response(error, status=turn.status, headers=sent_headers)
        if asked.streamed:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **sent_headers})
            with suppress(ConnectionError):
                await response.prepare(request)
                for event in islice(dialect.stream(served), turn.drop_after):
                    await response.write(event.encode())
                    await asyncio.sleep(turn.chunk_delay_s)
        else:
            response = web.json_response(dialect.reply(served), headers=sent_headers, dumps=dumps)
        if turn.drop_after is not None and request.transport:
            request.transport.close()
        return response


async def _pause(turn: Turn) -> None:
    if turn.delay_s:
        await asyncio.sleep(turn.delay_s)
    while turn.wait_for and not turn.wait_for.is_set():
        await asyncio.sleep(0.01)
