"""An A2A agent on the official SDK, on the listening socket whose descriptor is given. /polled does not stream."""

import asyncio
import socket
import sys

import httpx2
import uvicorn
from a2a import types
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

cancelled = []


class Agent(AgentExecutor):
    async def execute(self, context, queue):
        text, task = context.get_user_input(), TaskUpdater(queue, context.task_id, context.context_id)

        def saying(words):
            return task.new_agent_message([types.Part(text=words)])

        if context.current_task:
            text = f"you chose {text}"
        else:
            await queue.enqueue_event(new_task_from_user_message(context.message))
        await task.start_work(saying("half way"))
        if text == "ask":
            return await task.requires_input(saying("Which colour?"))
        if text == "fail":
            return await task.failed(saying("out of order"))
        if text == "hang":
            await asyncio.sleep(600)
        if text == "meter":
            access = context.metadata["harness-broker/access"]
            body = {"model": access["model"], "messages": [{"role": "user", "content": "hi"}]}
            async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {access['token']}"}) as http:
                reply = await http.post(f"{access['llm_url']}/v1/chat/completions", json=body)
            text = reply.json()["choices"][0]["message"]["content"]
        await task.add_artifact([types.Part(text="echo: ")], artifact_id="answer")
        await task.add_artifact([types.Part(text=text)], artifact_id="answer", append=True)
        return await task.complete()

    async def cancel(self, context, queue):
        cancelled.append(context.task_id)
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


def mounted(url, path):
    interface = types.AgentInterface(url=f"{url}{path}/rpc", protocol_binding="JSONRPC", protocol_version="1.0")
    capabilities = types.AgentCapabilities(streaming=path != "/polled")
    card = types.AgentCard(name="echo", version="1", supported_interfaces=[interface], capabilities=capabilities)
    handler = DefaultRequestHandler(Agent(), InMemoryTaskStore(), card)
    return Mount(path, routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")])


listener = socket.socket(fileno=int(sys.argv[1]))
mounts = [mounted(f"http://127.0.0.1:{listener.getsockname()[1]}", path) for path in ("/streamed", "/polled")]
app = Starlette(routes=[*mounts, Route("/cancelled", lambda _: JSONResponse(cancelled))])
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
