"""What every ending says beside its reason: errors that were left standing, and what to do next."""

from collections.abc import Sequence

from broker.executor import Json, StopReason
from broker.journal import events
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.store import Db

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
    kinds = [EventType.TOOL_REQUESTED, EventType.TOOL_FINISHED]
    for event in events.of_types(db, task.id, task.state.attempt_seq, kinds):
        if event.type == EventType.TOOL_REQUESTED:
            args = event.data["args"]
            target = args.get("path") or args.get("command") or args.get("url") or ""
            calls[event.data["call_id"]] = event.data["tool"], str(target)[:ERROR_CHARS]
        elif call := calls.get(event.data["call_id"]):
            if event.data["result"]["is_error"]:
                standing[call] = event.data["result"]["text"][-ERROR_CHARS:]
            else:
                standing.pop(call, None)
                standing.pop((call[0], ""), None)
    listed = list(standing.items())[-MAX_LISTED:]
    return [{"tool": tool, "target": target, "error": error} for (tool, target), error in listed]


def next_steps(
    db: Db,
    task: Task,
    stop_reason: StopReason,
    changed: Sequence[str],
    errors: Sequence[Json],
    planned: Sequence[str],
    *,
    has_unread: bool,
) -> list[str]:
    steps = [_ADVICE[stop_reason].format(id=task.id, executor=task.executor)] if stop_reason in _ADVICE else []
    if has_unread and stop_reason != "cancelled":
        steps.append(f"{task.executor} did not read the last message. Send it in a new task with `follows: {task.id}`.")
    if errors:
        steps.append(f"Look into the call that still fails: {errors[-1]['tool']} {errors[-1]['target']}".strip())
    if changed:
        steps.append(f"Review the changes to {', '.join(changed[:3])}{' and more' if changed[3:] else ''}.")
    if task.state.has_todos and (latest := events.latest(db, task.id, 0, EventType.TASK_TODOS)):
        steps += [f"Still to do: {todo['text']}" for todo in latest.data["todos"] if todo["status"] != "done"][:2]
    return [*steps, *(planned if stop_reason == "done" else ())][:MAX_NEXT_STEPS]
