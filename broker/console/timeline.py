"""A task's events as the lines of its timeline. A call and its result make one line."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from broker.console.formats import as_json, words
from broker.executor import Json
from broker.schemas.tasks import EventView

IMAGE_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}
"""Not SVG, which can hold script."""
NOTE_CHARS = 300
_UNSHOWN = ("attempt.checkpoint", "attempt.answered", "task.waiting")
_STREAMED = ("model.text", "tool.output")
_RESULTS = ("model.replied", "model.failed", "tool.finished")


@dataclass
class Line:
    event: EventView
    title: str
    note: str = ""
    tone: str = ""
    is_step: bool = False
    is_open: bool = False
    """A step with no result yet."""
    cost_usd: str | None = None
    images: list[str] = field(default_factory=list)


def image_type(path: str) -> str | None:
    return IMAGE_TYPES.get(PurePosixPath(path).suffix.lower())


def lines(events: Sequence[EventView]) -> list[Line]:
    found: list[Line] = []
    calls: dict[str, Line] = {}
    streamed = ""
    for event in events:
        if event.type in _STREAMED:
            streamed = (streamed + event.data["text"])[-NOTE_CHARS:]
        elif event.type in _RESULTS and (begun := calls.pop(event.data["call_id"], None)):
            _finish(begun, event.data)
            streamed = ""
        elif event.type not in _UNSHOWN and not (event.type == "task.todos" and event.data["by"] is None):
            found.append(line := _line(event))
            line.note = line.note[:NOTE_CHARS]
            if line.is_step:
                calls[event.data["call_id"]] = line
    if streamed and calls:
        [*calls.values()][-1].note = streamed
    return found


def _line(event: EventView) -> Line:
    data = event.data
    match event.type:
        case "model.requested":
            return Line(event, f"Model {data['model']}", is_step=True, is_open=True)
        case "tool.requested":
            tone = {"deny": "bad", "ask": "warn"}.get(data["effect"], "")
            return Line(event, data["tool"], _gist(data["args"]), tone, is_step=True, is_open=True)
        case "task.submitted":
            return Line(event, "Submitted")
        case "attempt.started" | "attempt.resumed":
            return Line(event, f"{words(event.type.removeprefix('attempt.'))} on {data['executor']}")
        case "attempt.ended":
            return Line(event, f"Handed to {data['next_executor']}", words(data["stop_reason"]), "warn")
        case "task.message":
            return Line(event, f"Message from {data['by'] or 'the checks'}", data["text"])
        case "task.todos":
            return Line(event, f"Todos set by {data['by']}")
        case "task.spawned":
            return Line(event, "Started a child task", data["task_id"])
        case "approval.requested":
            call = f"{data['tool']} {_gist(data['args'])}" if data.get("tool") else ""
            return Line(event, "Asked for approval", call, "warn")
        case "approval.decided":
            tone = "good" if data["decision"] == "approved" else "bad"
            return Line(event, f"{words(data['decision'])} by {data['by']}", data["reason"], tone)
        case "task.ended":
            tone = {"succeeded": "good", "failed": "bad"}.get(data.get("status", ""), "")
            return Line(event, words(data.get("status", "ended")), data.get("outcome") or data.get("error") or "", tone)
    return Line(event, words(event.type.removeprefix("task.")), str(data.get("text") or ""))


def _finish(line: Line, data: Json) -> None:
    line.is_open, line.cost_usd = False, data.get("cost_usd")
    result = data.get("result", {})
    line.images = [path for path in result.get("artifacts") or () if image_type(path)]
    if problem := data.get("error") or (result.get("is_error") and result["text"]):
        line.tone, line.note = "bad", problem[:NOTE_CHARS]
    elif "input_tokens" in data:
        line.note = f"{data['input_tokens']:,} tokens in, {data['output_tokens']:,} out"


def _gist(args: Json) -> str:
    if isinstance(todos := args.get("todos"), list):
        return f"{sum(isinstance(todo, dict) and todo.get('status') == 'done' for todo in todos)} of {len(todos)} done"
    main = next((args[name] for name in ("command", "text", "path", "url", "question") if name in args), None)
    return main if isinstance(main, str) else as_json(args, None)
