"""The reference task on pydantic-ai behind an HTTP endpoint, with no policy or ledger, and durable only on request."""

import sys
from contextlib import asynccontextmanager

import uvicorn
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

port, provider_url, durability = sys.argv[1:]


async def read_file(context: RunContext[dict[str, str]], path: str) -> str:
    """Read a text file."""
    return context.deps[path]


capabilities = []
if durability == "dbos":
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "reference", "system_database_url": "sqlite:///dbos.sqlite", "log_level": "ERROR"})
    capabilities.append(DBOSDurability())

model = OpenAIChatModel("gpt-5-mini", provider=OpenAIProvider(base_url=provider_url, api_key="made-up"))
agent = Agent(model, name="reference", deps_type=dict, tools=[read_file], capabilities=capabilities)


async def work(prompt: str, files: dict[str, str]) -> str:
    return (await agent.run(prompt, deps=files)).output


if durability == "dbos":
    work = DBOS.workflow()(work)


@asynccontextmanager
async def lifespan(app):
    if durability == "dbos":
        DBOS.launch()
    yield


async def run_task(request):
    task = await request.json()
    return JSONResponse({"output": await work(task["input"], task["files"])})


app = Starlette(routes=[Route("/tasks", run_task, methods=["POST"])], lifespan=lifespan)
uvicorn.run(app, port=int(port), log_level="error", access_log=False)
