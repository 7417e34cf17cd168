"""Any program as an agent: the input on stdin, the output on stdout, and its model calls through the meter."""

from pydantic import Field

from broker.executor import Adapter, Done, Failed, Guarantees, Program, Result, Run
from broker_adapters.briefs import brief

INSTRUCTIONS = "/run/agent/instructions.md"


def broker_environment(run: Run, has_model: bool) -> dict[str, str]:
    """What leads the vendors' SDKs to the meter."""
    url, token = run.access.url, run.access.token
    return {
        "OPENAI_BASE_URL": f"{url}/llm/v1",
        "OPENAI_API_KEY": token,
        "ANTHROPIC_BASE_URL": f"{url}/llm",
        "ANTHROPIC_API_KEY": token,
        "GOOGLE_GEMINI_BASE_URL": f"{url}/llm",
        "GEMINI_API_KEY": token,
        "BROKER_MODEL": run.model_info().name if has_model else "",
        "BROKER_MCP_URL": f"{url}/mcp",
        "BROKER_TOKEN": token,
    }


class Command(Adapter):
    command: list[str] = Field(min_length=1)
    env: dict[str, str] = Field(default_factory=dict)
    idempotent: bool = False
    """It may be started again after a crash."""

    @property
    def guarantees(self) -> Guarantees:
        return Guarantees(metered=True, workspace=True, resumable=self.idempotent, sandboxed=True)

    @property
    def program(self) -> Program:
        return Program(self.command[0], self.env)

    async def run(self, run: Run) -> Result:
        text = brief(run, await run.inbox())
        env = broker_environment(run, bool(self.model)) | {"BROKER_INSTRUCTIONS_FILE": INSTRUCTIONS}
        async with run.process(
            self.command, env=self.env | env, files={INSTRUCTIONS: run.task.instructions}
        ) as process:
            process.send(text.encode())
            process.close_input()
            output = (await process.output()).decode(errors="replace")
            code = await process.wait()
        if code:
            return Failed(f"The command exited with {code}. {process.errors}".strip(), detail={"exit_code": code})
        return Done(output.removesuffix("\n"))
