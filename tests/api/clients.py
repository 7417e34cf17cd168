"""The official clients, pointed at a broker."""

import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import mcp
import openai
from a2a import types
from a2a.client import ClientConfig, create_client
from google.protobuf.json_format import MessageToDict, ParseDict
from mcp.client.streamable_http import streamable_http_client

from broker.util.ids import new_id
from broker_adapters.cli import node
from broker_adapters.cli.packages import agents_folder
from tests.support import need

NODE_FOLDER = Path(__file__).parent / "node"


def key_of(broker, by):
    return "hbk_" + "0" * 48 if by == "unknown" else broker.key(by)


def bearer(broker, by):
    return {"Authorization": f"Bearer {key_of(broker, by)}"}


def openai_client(broker, by="app", **options):
    return openai.OpenAI(base_url=f"{broker.url}/openai/v1", api_key=key_of(broker, by), **options)


@asynccontextmanager
async def mcp_client(broker, by="app", headers=None, **options):
    async with (
        httpx2.AsyncClient(headers=bearer(broker, by) | (headers or {}), timeout=60) as http,
        mcp.Client(streamable_http_client(f"{broker.url}/mcp", http_client=http), **options) as client,
    ):
        yield client


@asynccontextmanager
async def a2a_client(broker, by="app", **options):
    async with httpx2.AsyncClient(headers=bearer(broker, by), timeout=60) as http:
        yield await create_client(broker.url, ClientConfig(httpx_client=http, **options))


def a2a_message(text, **fields):
    message = {"messageId": new_id("msg"), "role": "ROLE_USER", "parts": [{"text": text}], **fields}
    return ParseDict({"message": message}, types.SendMessageRequest())


async def a2a_send(client, text, **fields):
    return [MessageToDict(event) async for event in client.send_message(a2a_message(text, **fields))]


def run_node(*arguments, env=None):
    program = node.find(agents_folder(), (22, 0))
    need(not program and "Node.js 22 is missing. Run `make agents`.")
    need(not (NODE_FOLDER / "node_modules").exists() and f"Run `npm ci` in {NODE_FOLDER}.")
    command = [program, *map(str, arguments)]
    return subprocess.run(command, cwd=NODE_FOLDER, env=env or {}, capture_output=True, text=True, timeout=120)


def run_examples(page, language, broker, folder):
    """Runs a page's code blocks in one language as one program, and returns what it printed."""
    code = "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    assert code
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app")}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-c", code] if language == "python" else ["bash", "-euo", "pipefail", "-c", code]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout
