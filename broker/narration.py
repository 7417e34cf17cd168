"""A task's events as lines for a person."""

import json

from broker.events import (
    AgentEvent,
    ApprovalRequested,
    AttemptResumed,
    AttemptStarted,
    Delivered,
    Event,
    ModelFailed,
    ModelReplied,
    ScreenChanged,
    TaskWaiting,
    ToolFinished,
    ToolRequested,
)

LINE_CHARS = 160


def describe_event(event: Event) -> str | None:
    """None for an event that is not worth a line."""
    line = None
    match event:
        case AttemptStarted(executor=executor):
            line = f"started on {executor}"
        case AttemptResumed(executor=executor):
            line = f"resumed on {executor}"
        case ModelReplied():
            line = f"model: {event.input_tokens} tokens in, {event.output_tokens} out, ${event.cost_usd}"
            line += " (estimated)" if event.basis == "estimated" else ""
        case ModelFailed(error=error):
            line = f"model failed: {error}"
        case ToolRequested(tool=tool, args=args):
            line = f"{tool} {json.dumps(args, ensure_ascii=False)}"
        case ToolFinished(result=result) if result.is_error:
            line = f"  failed: {result.text}"
        case ApprovalRequested(approval_id):
            line = f"asked for approval {approval_id}"
        case ScreenChanged(text=text):
            line = text
        case Delivered(branch=branch):
            line = f"pushed to {branch}"
        case TaskWaiting(waiting_for, detail):
            line = f"waiting for {waiting_for} {detail.get('approval_id') or detail.get('reason') or ''}"
        case AgentEvent(data, "agent.text" | "agent.progress"):
            line = data.get("text")
    if not line:
        return None
    line = str(line).replace("\n", " ")
    return line if len(line) <= LINE_CHARS else line[: LINE_CHARS - 1] + "…"
