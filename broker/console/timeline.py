"""A task's events as the lines of its timeline. A call and its result make one line."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from broker.console.formats import advice, as_json, words
from broker.console.viewing import is_image
from broker.events import (
    AnswerKept,
    ApprovalDecided,
    ApprovalRequested,
    AttemptAnswered,
    AttemptEnded,
    AttemptResumed,
    AttemptStarted,
    CancelRequested,
    Checkpoint,
    ChildSpawned,
    Delivered,
    ModelFailed,
    ModelReplied,
    ModelRequested,
    ModelText,
    TaskEnded,
    TaskMessage,
    TaskSubmitted,
    TaskWaiting,
    TodosSet,
    ToolFinished,
    ToolOutput,
    ToolRequested,
    WorkChecked,
)
from broker.executor import Json
from broker.schemas.tasks import EventView

NOTE_CHARS = 300
MAIN_ARGUMENTS = ("command", "text", "path", "url", "program", "question", "input", "reason")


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
    is_estimate: bool = False
    images: list[str] = field(default_factory=list)


def lines(events: Sequence[EventView]) -> list[Line]:
    found: list[Line] = []
    calls: dict[str, Line] = {}
    streamed = ""
    for view in events:
        match event := view.parsed():
            case ModelText(text) | ToolOutput(text):
                streamed = (streamed + text)[-NOTE_CHARS:]
            case ModelReplied() | ModelFailed() | ToolFinished() if event.call_id in calls:
                _finish(calls.pop(event.call_id), event)
                streamed = ""
            case Checkpoint() | AttemptAnswered() | TaskWaiting() | TodosSet(by=None):
                pass
            case _:
                title, note, tone = _wording(view)
                found.append(line := Line(view, title, note[:NOTE_CHARS], tone))
                if isinstance(event, ModelRequested | ToolRequested):
                    line.is_step = line.is_open = True
                    calls[event.call_id] = line
    if streamed and calls:
        [*calls.values()][-1].note = streamed
    return found


def unfinished_text(events: Sequence[EventView]) -> str:
    """What the model has written so far of the reply that is under way."""
    pieces: list[str] = []
    for view in events:
        match view.parsed():
            case ModelText(text):
                pieces.append(text)
            case ModelRequested() | ModelFailed():
                pieces.clear()
    return "".join(pieces)


def undecided(lines: Sequence[Line]) -> str | None:
    """The approval that the last line asks for. A task with a live agent waits for it while running."""
    last = lines[-1].event.parsed() if lines else None
    return last.approval_id if isinstance(last, ApprovalRequested) else None


def last_change(events: Sequence[EventView]) -> int:
    """The number of the last event after which the files may differ."""
    changing, seq = set[str](), 0
    for view in events:
        match view.parsed():
            case ToolRequested(call_id=call_id, tool="write_file" | "edit_file" | "shell"):
                changing.add(call_id)
            case ToolFinished(call_id=call_id) if call_id in changing:
                seq = view.seq
    return seq


def _wording(view: EventView) -> tuple[str, str, str]:
    """A line's title, note and tone."""
    match view.parsed():
        case ModelRequested(model=model):
            return f"Model {model}", "", ""
        case ToolRequested(tool=tool, args=args, effect=effect):
            return tool, gist(args), {"deny": "bad", "ask": "warn"}.get(effect or "", "")
        case TaskSubmitted():
            return "Submitted", "", ""
        case AttemptStarted(executor=executor):
            return f"Started on {executor}", "", ""
        case AttemptResumed(executor=executor):
            return f"Resumed on {executor}", "", ""
        case AnswerKept(output):
            return "Answered before the message", output, ""
        case AttemptEnded(next_executor=executor, stop_reason=reason):
            return f"Handed to {executor}", words(reason), "warn"
        case TaskMessage(text, by):
            return f"Message from {by or 'the checks'}", text, ""
        case TodosSet(by=by):
            return f"Todos set by {by}", "", ""
        case CancelRequested(by):
            return f"Stopped by {by}", "", "warn"
        case ChildSpawned(task_id):
            return "Started a child task", task_id, ""
        case ApprovalRequested(tool=asked, args=args):
            return "Asked for approval", f"{asked} {gist(args)}" if asked else "", "warn"
        case ApprovalDecided(_, decision, by, reason):
            return f"{words(decision)} by {by}", reason, "good" if decision == "approved" else "bad"
        case WorkChecked():
            return "Ready to deliver", "", ""
        case Delivered(url, branch):
            return f"Pushed to {branch}", url, "good"
        case TaskEnded(status, outcome=outcome, error=error):
            return words(status), outcome or advice(error or ""), {"succeeded": "good", "failed": "bad"}.get(status, "")
    return words(view.type.removeprefix("task.")), str(view.data.get("text") or ""), ""


def _finish(line: Line, result: ModelReplied | ModelFailed | ToolFinished) -> None:
    line.is_open = False
    line.is_estimate = not isinstance(result, ToolFinished) and result.basis == "estimated"
    match result:
        case ModelReplied():
            line.cost_usd = result.cost_usd
            line.note = f"{result.input_tokens:,} tokens in, {result.output_tokens:,} out"
        case ModelFailed():
            line.cost_usd, line.tone, line.note = result.cost_usd, "bad", result.error[:NOTE_CHARS]
        case ToolFinished(_, outcome):
            line.images = [path for path in outcome.artifacts if is_image(path)]
            if outcome.is_error and outcome.text:
                line.tone, line.note = "bad", outcome.text[:NOTE_CHARS]


def gist(args: Json) -> str:
    if isinstance(todos := args.get("todos"), list):
        return f"{sum(isinstance(todo, dict) and todo.get('status') == 'done' for todo in todos)} of {len(todos)} done"
    main = next((args[name] for name in MAIN_ARGUMENTS if name in args), None)
    return main if isinstance(main, str) else as_json(args, None)
