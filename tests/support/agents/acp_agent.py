"""An ACP agent on the official SDK. It asks its model once, and asks leave for each line of its prompt with a $."""

import asyncio
import json
import os
import subprocess
from urllib.request import Request, urlopen

import acp
from acp import schema

OPTIONS = [
    schema.PermissionOption(option_id=f"choose-{kind}", name=kind, kind=kind)
    for kind in ("allow_always", "allow_once", "reject_once")
]


class Agent:
    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(protocol_version=protocol_version)

    async def new_session(self, **_):
        return schema.NewSessionResponse(session_id="only")

    async def prompt(self, session_id, prompt, **_):
        for number, line in enumerate(prompt[0].text.splitlines()):
            if line.startswith("$"):
                call = schema.ToolCallUpdate(tool_call_id=str(number), kind="execute", raw_input={"command": line[2:]})
                answer = await self.client.request_permission(session_id=session_id, tool_call=call, options=OPTIONS)
                if answer.outcome.option_id == "choose-allow_once":
                    subprocess.run(line[2:], shell=True)
        body = json.dumps({"model": os.environ["MODEL"], "messages": [{"role": "user", "content": "hi"}]}).encode()
        reply = json.load(urlopen(Request(os.environ["URL"], body, {"Authorization": f"Bearer {os.environ['KEY']}"})))
        text = schema.TextContentBlock(type="text", text=reply["choices"][0]["message"]["content"])
        update = schema.AgentMessageChunk(session_update="agent_message_chunk", content=text)
        await self.client.session_update(session_id=session_id, update=update)
        return schema.PromptResponse(stop_reason="end_turn")


asyncio.run(acp.run_agent(Agent()))
