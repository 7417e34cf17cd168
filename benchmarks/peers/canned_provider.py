"""A provider that costs next to nothing: it repeats replies of the scripted one. It takes a port."""

import asyncio
import sys
from contextlib import suppress
from functools import cache

import httpx2
import uvloop
from aiohttp import web

from benchmarks import agent_traffic
from broker.executor import Api
from broker.testing import ScriptedProvider, says

PACE_S = 0.002
ANSWER = says("word " * 100, chunks=100, output_tokens=100)


@cache
def reply(api: Api, is_streamed: bool) -> list[bytes]:
    with ScriptedProvider(lambda asked: ANSWER, strict=False) as provider:
        path = agent_traffic.path(api, agent_traffic.MODEL, is_streamed=is_streamed)
        body = agent_traffic.request(api, agent_traffic.MODEL, 2, is_streamed=is_streamed)
        body |= {"stream_options": {"include_usage": True}} if api == "openai-chat" and is_streamed else {}
        content = httpx2.post(provider.url + path, json=body, trust_env=False).raise_for_status().content
    end = b"\r\n\r\n" if content.endswith(b"\r\n\r\n") else b"\n\n"
    return [event + end for event in content.split(end)[:-1]] if is_streamed else [content]


async def answer(request: web.BaseRequest) -> web.StreamResponse:
    body = await request.content.read()
    api = next((api for api, path in agent_traffic.PATHS.items() if path == request.path), "gemini")
    if not (b'"stream":true' in body or "stream" in request.path):
        return web.Response(body=reply(api, False)[0], content_type="application/json")
    if agent_traffic.PACED.encode() not in body:
        return web.Response(body=b"".join(reply(api, True)), content_type="text/event-stream")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        for event in reply(api, True):
            await response.write(event)
            await asyncio.sleep(PACE_S)
    return response


async def serve() -> None:
    server = await asyncio.get_running_loop().create_server(
        web.Server(answer), "127.0.0.1", int(sys.argv[1]), backlog=4096
    )
    await server.serve_forever()


uvloop.run(serve())
