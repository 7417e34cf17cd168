"""Any Agent Client Protocol agent, in the sandbox. What it asks about goes to the gate, but it need not ask."""

import re
from collections.abc import Sequence

from pydantic import Field

from broker.executor import Guarantees, Json, Process, Program, Result
from broker_adapters.cli.acp_client import AcpClient
from broker_adapters.cli.driver import Launch, SessionAgent
from broker_adapters.cli.session import Call, Session
from broker_adapters.command import broker_environment


class AcpAgent(SessionAgent):
    name = "acp"

    command: list[str] = Field(min_length=1)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """`{url}`, `{token}` and `{model}` are filled in, here and in `command`."""
    resumable: bool = False
    """It can load its session after a crash or a long wait."""

    @property
    def guarantees(self) -> Guarantees:
        always = {"workspace": True, "sandboxed": True, "continues_conversations": True}
        return Guarantees(metered=bool(self.model), resumable=self.resumable, **always)

    @property
    def session_paths(self) -> Sequence[str]:
        return (".",) if self.resumable else ()

    @property
    def program(self) -> Program:
        return Program(self.command[0], self.env)

    def launch(self, session: Session) -> Launch:
        access = session.run.access
        given = broker_environment(session.run, bool(self.model))
        values = {"url": access.url, "token": access.token, "model": given["BROKER_MODEL"]}

        def filled(text: str) -> str:
            return re.sub(r"\{(url|token|model)\}", lambda match: values[match[1]], text)

        env = given | {name: filled(text) for name, text in self.env.items()}
        return Launch([filled(part) for part in self.command], env)

    async def converse(self, session: Session, process: Process, prompt: str) -> Result | None:
        run = session.run
        headers = [{"name": "Authorization", "value": f"Bearer {run.access.token}"}]
        server = {"type": "http", "name": "broker", "url": f"{run.access.url}/mcp", "headers": headers}
        text = prompt if session.has_task else f"{run.task.instructions}\n\n{prompt}".strip()
        return await AcpClient(session, process, _shared_call).converse(text, [server])

    def translate(self, tool: str, args: Json) -> Sequence[Call]:
        return [] if tool == "broker" else [(tool, args)]


def _shared_call(call: Json) -> Call:
    """The protocol says only what kind a call is, and where. Its arguments have no fixed names."""
    kind, args = call.get("kind", "other"), call["rawInput"]
    diff: Json = next((part for part in call.get("content", ()) if part.get("type") == "diff"), {})
    paths = {place["path"] for place in (*call.get("locations", ()), diff) if "path" in place}
    if kind == "other" and re.match(r"(mcp[_.]+)?broker[_./]", call["name"] or ""):
        return "broker", {}
    if kind == "execute" and isinstance(args.get("command"), str):
        return "shell", {"command": args["command"]}
    if kind == "read" and len(paths) == 1:
        return "read_file", {"path": paths.pop()}
    if kind in ("edit", "delete") and len(paths) == 1:
        return "write_file", {"path": paths.pop(), "content": diff.get("newText") or args.get("content", "")}
    return f"acp.{kind}", {"title": call.get("title"), **args}
