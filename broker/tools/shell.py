import asyncio

from pydantic import Field

from broker.executor import ToolResult
from broker.tools.tool import Arguments, Bench, ToolError, excerpt, workspace_tool

# The command comes on stdin, since an argument cannot be longer than 128 KB.
SHELL = ("bash", "-c", 'exec 2>&1; command=$(cat); exec </dev/null; eval "$command"')


class ShellArguments(Arguments):
    command: str
    timeout_s: float = Field(default=120, gt=0, le=3600)


@workspace_tool(ShellArguments, "changes")
async def shell(bench: Bench, args: ShellArguments) -> ToolResult:
    """Run a bash command in the workspace. Nothing that it starts outlives it."""
    try:
        async with asyncio.timeout(args.timeout_s), bench.confine(SHELL) as process:
            process.send(args.command.encode())
            process.close_input()
            output = excerpt((await process.output()).decode(errors="replace"))
            code = await process.wait()
    except TimeoutError:
        raise ToolError(f"The command was stopped after {args.timeout_s:g} s. Do less, or raise timeout_s.") from None
    return ToolResult(f"{output}\n[exit code {code}]" if code else output, is_error=code != 0)
