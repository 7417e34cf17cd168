"""What every ending says beside its reason: errors that were left standing, and what to do next."""

from collections.abc import Sequence

from broker.events import TodosSet, ToolFinished, ToolRequested
from broker.executor import Json, StopReason
from broker.journal import events
from broker.store import Db
from broker.tasks.state import Ending, Task
from broker.tools.gate import MESSAGES_FIRST

MAX_LISTED = 20
MAX_NEXT_STEPS = 5
ERROR_CHARS = 300

_GO_ON = "Go on from here in a new task with `follows: {id}` and a higher limits.{limit}."
_ADVICE: dict[StopReason, str] = {
    "max_cost": _GO_ON.replace("{limit}", "max_cost_usd"),
    "max_steps": _GO_ON.replace("{limit}", "max_steps"),
    "timeout": _GO_ON.replace("{limit}", "timeout_s"),
    "stuck": "Give it the hint that it lacks in a new task with `follows: {id}`, or try another executor.",
    "check_failed": "Read the failed checks, then try a stronger executor, or a new task with `follows: {id}`.",
    "denied": "Ask an admin about the rule that refused it.",
    "expired": "Submit it again, and answer it sooner.",
    "interrupted": "Check what {executor} had already done before you submit it again.",
    "error": "Deal with the error, then submit it again.",
}


def unresolved_errors(db: Db, task: Task) -> list[Json]:
    """Tool calls that failed and never succeeded afterwards, whatever the agent claims."""
    if not task.state.had_tool_errors:
        return []
    calls: dict[str, tuple[str, str]] = {}
    standing: dict[tuple[str, str], str] = {}
    past: list[ToolRequested | ToolFinished] = events.of_kinds(
        db, task.id, task.state.attempt_seq, ToolRequested, ToolFinished
    )
    for event in past:
        if isinstance(event, ToolRequested):
            target = event.args.get("path") or event.args.get("command") or event.args.get("url") or ""
            calls[event.call_id] = event.tool, str(target)[:ERROR_CHARS]
        elif (call := calls.get(event.call_id)) and MESSAGES_FIRST not in event.result.text:
            if event.result.is_error:
                standing[call] = event.result.text[-ERROR_CHARS:]
            else:
                standing.pop(call, None)
                standing.pop((call[0], ""), None)
    listed = list(standing.items())[-MAX_LISTED:]
    return [{"tool": tool, "target": target, "error": error} for (tool, target), error in listed]


def next_steps(db: Db, task: Task, ending: Ending, errors: Sequence[Json], *, has_unread: bool) -> list[str]:
    stop_reason, changed = ending.stop_reason, ending.changed
    steps = [_ADVICE[stop_reason].format(id=task.id, executor=task.executor)] if stop_reason in _ADVICE else []
    if has_unread and stop_reason != "cancelled":
        steps.append(f"{task.executor} did not read the last message. Send it in a new task with `follows: {task.id}`.")
    if errors:
        steps.append(f"Look into the call that still fails: {errors[-1]['tool']} {errors[-1]['target']}".strip())
    if changed:
        steps.append(f"Review the changes to {', '.join(changed[:3])}{' and more' if changed[3:] else ''}.")
    if task.state.has_todos and (latest := events.latest(db, task.id, 0, TodosSet)):
        steps += [f"Still to do: {todo['text']}" for todo in latest.todos if todo["status"] != "done"][:2]
    return [*steps, *(ending.planned_steps if stop_reason == "done" else ())][:MAX_NEXT_STEPS]
