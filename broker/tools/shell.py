import asyncio

from pydantic import Field

from broker.events import ToolOutput
from broker.executor import ARTIFACTS, Failed, ProcessError, Stop, ToolResult
from broker.sandbox.disk import OutOfDisk
from broker.tools.tool import Arguments, ToolContext, broker_tool
from broker.util.redaction import redact
from broker.workspaces.workspace import Workspace

# The command comes on stdin, since an argument cannot be longer than 128 KB.
SHELL = ("bash", "-c", 'exec 2>&1; command=$(cat); exec </dev/null; eval "$command"')
RELAY_INTERVAL_S = 1.0
RELAYED_CHARS = 4000


class ShellArguments(Arguments):
    command: str
    timeout_s: float = Field(default=120, gt=0, le=3600)


@broker_tool(ShellArguments, "workspace", "changes")
async def shell(context: ToolContext, args: ShellArguments) -> ToolResult:
    """Run a bash command in the workspace. Nothing that it starts outlives it."""
    before = await asyncio.to_thread(_fingerprint, context.workspace)
    output = bytearray()
    relay = asyncio.create_task(_relay(context, output))
    try:
        async with asyncio.timeout(args.timeout_s), context.confine(SHELL) as process:
            process.send(args.command.encode())
            process.close_input()
            await process.output(so_far=output)
            code = await process.wait()
        # A command's own errors are in its output. These are the sandbox's, such as that it has no bash.
        fault = f"{process.errors}\n[exit code {code}]" if code else ""
    except TimeoutError:
        fault = f"\n[The command was stopped after {args.timeout_s:g} s. Do less, or raise timeout_s.]"
    except OutOfDisk as error:
        raise Stop(Failed(str(error))) from None
    except ProcessError as error:
        fault = f"\n[{error} Do not run it again unchanged.]"
    finally:
        relay.cancel()
    changed = await asyncio.to_thread(_fingerprint, context.workspace) != before
    return ToolResult(output.decode(errors="replace") + fault, is_error=bool(fault), changed=changed)


async def _relay(context: ToolContext, output: bytearray) -> None:
    """Shows whoever is watching the latest output of a long command."""
    relayed = 0
    while True:
        await asyncio.sleep(RELAY_INTERVAL_S)
        if len(output) > relayed:
            # Whole lines only, since a secret that was cut in two would not be masked.
            end = max(output.rfind(b"\n", relayed), output.rfind(b"\r", relayed), relayed - 1) + 1
            if text := redact(output[max(relayed, end - 10 * RELAYED_CHARS) : end].decode(errors="replace")):
                context.writer.show(ToolOutput(text[-RELAYED_CHARS:]))
            relayed = end


def _fingerprint(workspace: Workspace) -> int:
    """Of names and sizes only, so that a cache that is written anew is not taken for progress."""
    entries = workspace.entries()
    return hash(tuple((path, facts.st_size) for path, facts in entries if not path.startswith(f"{ARTIFACTS}/")))
