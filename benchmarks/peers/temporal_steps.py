"""The reference task as a Temporal workflow with one activity for each step. It has no policy and no ledger.

It is tuned as the broker is: eager starts and no workflow sandbox. Arguments: port, provider URL, Temporal's address.
"""

import sys
import uuid
from datetime import timedelta

import aiohttp
import orjson
import uvloop
from aiohttp import web
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": PATH}}]
TIMEOUTS = {"start_to_close_timeout": timedelta(seconds=60)}


@workflow.defn(sandboxed=False)
class Agent:
    @workflow.run
    async def run(self, task: dict) -> str:
        messages = [{"role": "user", "content": task["input"]}]
        while True:
            messages.append(said := await workflow.execute_activity("ask_model", messages, **TIMEOUTS))
            if not said.get("tool_calls"):
                return said["content"]
            for call in said["tool_calls"]:
                arguments = [task["files"], call["function"]["arguments"]]
                text = await workflow.execute_activity("read_file", args=arguments, **TIMEOUTS)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})


async def serve(port: str, provider: str, temporal: str) -> None:
    client, session = await Client.connect(temporal), aiohttp.ClientSession()

    @activity.defn
    async def ask_model(messages: list) -> dict:
        body = {"model": "gpt-5-mini", "messages": messages, "tools": TOOLS}
        async with session.post(f"{provider}/chat/completions", json=body) as reply:
            return (await reply.json())["choices"][0]["message"]

    @activity.defn
    async def read_file(files: dict, arguments: str) -> str:
        return files[orjson.loads(arguments)["path"]]

    async def submit(request: web.Request) -> web.Response:
        place = {"id": uuid.uuid4().hex, "task_queue": "steps", "request_eager_start": True}
        output = await client.execute_workflow(Agent.run, await request.json(), **place)
        return web.Response(body=orjson.dumps({"output": output}))

    app = web.Application()
    app.add_routes([web.post("/tasks", submit)])
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", int(port)).start()
    await Worker(client, task_queue="steps", workflows=[Agent], activities=[ask_model, read_file]).run()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
