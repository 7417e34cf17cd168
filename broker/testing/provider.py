"""A model provider on loopback that answers from a script, refuses what a real one would, and keeps its own bill."""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Self

import uvloop
from aiohttp import web

from broker.executor import Api, Json
from broker.testing import catalogue, embeddings
from broker.testing.dialects import COUNTING, DIALECTS
from broker.testing.dialects.base import Dialect
from broker.testing.errors import Refused, on_the_wire, overflow_message, require
from broker.testing.script import Asked, Failure, Script, Served, Turn, says
from broker.testing.tokens import PromptCache, count_tokens
from broker.testing.vendors import RETIRED_MODELS, VENDORS, Vendor
from broker.util.ids import new_id
from broker.util.jsontext import dumps, loads

API_KEY = "made-up-provider-key"
ALWAYS_DONE = (says("Done."),)
BASE_PATHS = {"openai-chat": "/v1", "openai-responses": "/v1", "anthropic": "", "gemini": ""}
MODEL_PATHS = ("/v1/models", "/v1beta/models", "/v1beta/openai/models")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class ScriptedProvider:
    """Use it as a context manager. Its script and its other settings may be replaced at any time."""

    def __init__(
        self, script: Script = ALWAYS_DONE, *, vendor: str = "plain", strict: bool = True, keep_records: bool = True
    ) -> None:
        self.script = script
        self.vendor = vendor
        """A name in `VENDORS`."""
        self.strict = strict
        """False takes any request that can be read, with any key."""
        self.api_key = API_KEY
        self.models: Sequence[str] | None = None
        """The names that it lists and serves. With None, it serves any that is not retired."""
        self.model_fields: Json = {}
        """Added to each model's description, such as its `shutdown_date`."""
        self.retired: Collection[str] = RETIRED_MODELS
        self.context_tokens = 1_000_000
        self.max_output_tokens = 128_000
        self.counts_tokens = False
        """True bills the input by its size and by `cache`, in place of the numbers in the script."""
        self.cache = PromptCache()
        self.asked: list[Asked] = []
        self.served: list[Served] = []
        self.counted: list[Json] = []
        self.embedded: list[Json] = []
        """Each reply to a request for embeddings."""
        self.refused: list[Failure] = []
        """What was wrong with each request that never reached the script."""
        self._keep_records = keep_records
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        app = web.Application(client_max_size=2**27)
        app.add_routes(self._routes())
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
        entry = {"api": api, "base_url": self.url + BASE_PATHS[api], "api_key": self.api_key}
        # The broker knows OpenAI by its address, which this is not.
        needs_field = api == "openai-chat" and "no_max_tokens" in self._vendor.quirks
        return entry | ({"output_cap_field": "max_completion_tokens"} if needs_field else {})

    @property
    def _vendor(self) -> Vendor:
        return VENDORS[self.vendor]

    def _routes(self) -> list[web.RouteDef]:
        def guarded(api: Api | None, handler: Handler) -> Handler:
            return partial(self._guard, api, handler)

        return [
            *(web.post(path, guarded(d.api, partial(self._answer, d))) for path, d in DIALECTS.items()),
            *(web.post(path, guarded(d.api, partial(self._count, d))) for path, d in COUNTING.items()),
            *(web.get(path + one, guarded(None, self._list)) for path in MODEL_PATHS for one in ("", "/{name:.+}")),
            web.post("/v1/embeddings", guarded("openai-chat", self._embed)),
            web.get("/api/ps", self._loaded_in_ollama),
            web.post("/api/generate", self._loaded_in_ollama),
        ]

    async def _guard(self, api: Api | None, handler: Handler, request: web.Request) -> web.StreamResponse:
        api = api or _listing_api(request)
        try:
            if self.strict:
                require(api in self._vendor.apis, f"Invalid URL ({request.method} {request.path})", status=404)
                # OpenRouter lists its models to anyone.
                if (self.vendor, request.method) != ("openrouter", "GET"):
                    self._check_key(request, api)
            return await handler(request)
        except Refused as refused:
            self.refused += [refused.failure] if self._keep_records else []
            return self._error(refused.failure, api, {})

    def _check_key(self, request: web.Request, api: Api) -> None:
        header = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}.get(api)
        given = request.headers.get(header or "") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if given != self.api_key and (given or self._vendor.needs_key):
            raise Refused(Failure(401, cause="bad_key"))

    def _check_model(self, name: str) -> None:
        known = name.removesuffix(":latest") if self.vendor == "ollama" else name
        if known in self.retired or (self.models is not None and known not in self.models):
            raise Refused(Failure(404, f"The model `{name}` does not exist.", "no_model"))

    async def _read(self, dialect: Dialect, request: web.Request) -> Asked:
        headers = {name.lower(): value for name, value in request.headers.items()}
        try:
            asked = dialect.read(loads(await request.read()), headers, request.path)
            if self.strict:
                dialect.check(asked, self._vendor)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Refused(Failure(400, f"A field is missing or of the wrong type: {error!r}")) from error
        # llama.cpp answers with the model that it has, whatever the name.
        if self.strict and self.vendor != "llama.cpp":
            self._check_model(asked.model)
        return asked

    def _check_size(self, dialect: Dialect, asked: Asked) -> None:
        vendor, limit = self._vendor, self.context_tokens
        too_large = f"max_tokens: {asked.cap} > {self.max_output_tokens}, which is the most that this model allows."
        require((asked.cap or 0) <= self.max_output_tokens, too_large)
        tokens = count_tokens(dialect.prompt(asked.body)[0])
        if tokens > limit and "cuts_input" not in vendor.quirks:
            raise Refused(Failure(400, overflow_message(vendor, asked.api, tokens, limit), "overflow"))
        if asked.cap and "cap_must_fit" in vendor.quirks:
            require(
                tokens + asked.cap <= limit,
                f"'max_tokens' or 'max_completion_tokens' is too large: {asked.cap}. This model's maximum context "
                f"length is {limit} tokens and your request has {tokens} input tokens "
                f"({asked.cap} > {limit} - {tokens}).",
            )

    async def _list(self, request: web.Request) -> web.Response:
        api = _listing_api(request)

        def entry(name: str) -> Json:
            usual = catalogue.describe(name, self._vendor, api, self.context_tokens, self.max_output_tokens)
            return usual | self.model_fields

        if name := request.match_info.get("name"):
            require(self.vendor not in ("vllm", "llama.cpp", "openrouter"), "Not Found", status=404)
            self._check_model(name)
            return web.json_response(entry(name))
        names = ["scripted-1"] if self.models is None else self.models
        return web.json_response(catalogue.listing([entry(name) for name in names], api))

    async def _loaded_in_ollama(self, request: web.Request) -> web.Response:
        """Ollama tells a model's true context only here, once a request with no prompt has loaded it."""
        if self.vendor != "ollama":
            raise web.HTTPNotFound
        if request.method == "POST":
            return web.json_response({"done": True, "done_reason": "load"})
        entries = [catalogue.describe(name, self._vendor, "openai-chat", 0, 0) for name in self.models or ()]
        loaded = [{"name": e["id"], "model": e["id"], "context_length": self.context_tokens} for e in entries]
        return web.json_response({"models": loaded})

    async def _count(self, dialect: Dialect, request: web.Request) -> web.Response:
        asked = await self._read(dialect, request)
        self.counted.append(asked.body)
        field = "totalTokens" if dialect.api == "gemini" else "input_tokens"
        return web.json_response({field: count_tokens(dialect.prompt(asked.body)[0])})

    async def _embed(self, request: web.Request) -> web.Response:
        body = loads(await request.read())
        self._check_model(body.get("model"))
        reply = embeddings.reply(body, self.context_tokens)
        self.embedded += [reply] if self._keep_records else []
        return web.json_response(reply)

    async def _answer(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        asked = await self._read(dialect, request)
        if self.strict:
            self._check_size(dialect, asked)
        turn = self.script(asked) if callable(self.script) else self.script[min(asked.step, len(self.script) - 1)]
        is_billed = not turn.failure or (turn.inside_200 and bool(turn.text))
        if self.counts_tokens and is_billed:
            turn = replace(turn, **self.cache.use(asked.model, *dialect.prompt(asked.body))._asdict())
        if self.counts_tokens and "cuts_input" in self._vendor.quirks:
            seen = min(turn.input_tokens + turn.cache_read_tokens, self.context_tokens)
            turn = replace(turn, input_tokens=seen, cache_read_tokens=0)
        output_tokens = turn.output_tokens if asked.cap is None else min(turn.output_tokens, asked.cap)
        served = Served(new_id("req"), asked, turn, output_tokens, self._vendor)
        if self._keep_records:
            self.asked.append(asked)
            self.served += [served] if is_billed else []
        await _pause(turn)
        sent_headers = {"x-request-id": served.id, **turn.headers}
        if turn.failure and not turn.inside_200:
            return self._error(turn.failure, asked.api, sent_headers)
        if asked.streamed:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **sent_headers})
            with suppress(ConnectionError):
                await response.prepare(request)
                for event in islice([turn.recorded] if turn.recorded else dialect.stream(served), turn.drop_after):
                    await response.write(event.encode())
                    await asyncio.sleep(turn.chunk_delay_s)
        else:
            response = web.json_response(text=turn.recorded or dumps(dialect.reply(served)), headers=sent_headers)
        if turn.drop_after is not None and request.transport:
            request.transport.close()
        return response

    def _error(self, failure: Failure, api: Api, headers: dict[str, str]) -> web.Response:
        error = on_the_wire(failure, self._vendor, api)
        # Gemini's OpenAI-compatible API puts an error in a list.
        body = [error.body] if (self.vendor, api) == ("gemini", "openai-chat") else error.body
        return web.json_response(body, status=error.status, headers=error.headers | headers)


def _listing_api(request: web.Request) -> Api:
    if request.path.startswith("/v1beta/models") or "x-goog-api-key" in request.headers:
        return "gemini"
    return "anthropic" if "anthropic-version" in request.headers else "openai-chat"


async def _pause(turn: Turn) -> None:
    if turn.delay_s:
        await asyncio.sleep(turn.delay_s)
    while turn.wait_for and not turn.wait_for.is_set():
        await asyncio.sleep(0.01)
