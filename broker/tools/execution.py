"""Running a call that the gate has let through: hooks, the timeout, and a result that the model can act on."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

from broker.errors import BrokerError
from broker.executor import Json, ProcessError, Stop, ToolResult
from broker.plugins import Hook
from broker.tools import artifacts
from broker.tools.tool import Tool, ToolContext, ToolError
from broker.util.jsontext import dumps, loads
from broker.util.redaction import redact, redact_json
from broker.workspaces.tree import PathError

log = logging.getLogger(__name__)


async def objection(hooks: Sequence[Hook], context: ToolContext, name: str, args: Json) -> str | None:
    try:
        for hook in hooks:
            if reason := await hook.before(context.for_plugins, name, dict(args)):
                return reason
    except Exception:
        log.exception("a hook failed", extra={"tool": name, "task_id": context.scope.task_id})
        return f"{name} was not run, since a hook of the broker failed. It may work later."
    return None


async def run(tool: Tool, context: ToolContext, args: Json, hooks: Sequence[Hook]) -> ToolResult:
    name = tool.spec.name
    advice = (
        "You may try again." if tool.spec.effect == "reads" else "Its outcome is unknown: check before you repeat it."
    )
    context.touch_data(tool.data)
    try:
        try:
            async with asyncio.timeout(tool.timeout_s):
                result = await tool.run(context, args)
        except (ToolError, PathError, ProcessError) as error:
            result = ToolResult(str(error), is_error=True)
        for hook in hooks:
            result = await hook.after(context.for_plugins, name, args, result)
        return artifacts.bounded(context, _masked(result))
    except TimeoutError:
        return ToolResult(f"{name} gave no answer in time. {advice}", is_error=True)
    except (BrokerError, Stop):
        raise
    except Exception as error:
        log.exception("a tool failed", extra={"tool": name, "task_id": context.scope.task_id})
        return ToolResult(f"{name} failed ({type(error).__name__}). {advice}", is_error=True)


def _masked(result: ToolResult) -> ToolResult:
    """This is where a secret could reach a model, and from there the answer and the files."""
    structured = result.structured and loads(redact_json(dumps(result.structured)))
    text = redact(result.text)
    return result if text == result.text and not structured else replace(result, text=text, structured=structured)
