"""Tasks that come from others: children work for their parent, and follow-ups go on from an ended task."""

from collections.abc import Sequence
from typing import Any

from broker.errors import BrokerError
from broker.executor import Child, Earlier, Json, Reply
from broker.journal import conversation, events, tasks
from broker.journal.events import EventType
from broker.journal.tasks import Task
from broker.schemas.tasks import ENDED
from broker.scope import CallScope
from broker.store import Db
from broker.tasks import prompt

MAX_DEPTH = 3
MAX_CHILDREN = 100
MAX_FOLLOWED_IN_GIST = 20


def adopt(child: Task, parent: Task) -> None:
    """A child has its parent's restrictions as well as its own, and spends from every ancestor's limit."""
    spec, inherited = child.spec, parent.spec
    if len(inherited.ancestors) >= MAX_DEPTH:
        raise BrokerError(422, "too_deep", f"Child tasks go {MAX_DEPTH} levels deep at most. Do this work yourself.")
    spec.ancestors = [(parent.id, inherited.max_cost), *inherited.ancestors]
    spec.tool_lists += inherited.tool_lists
    spec.max_cost = min(spec.max_cost, inherited.max_cost)
    spec.max_steps = min(spec.max_steps, max(inherited.max_steps - parent.state.steps, 1))
    spec.timeout_s = min(spec.timeout_s, max(inherited.timeout_s - parent.count_time() / 1000, 1))
    spec.teaches_routing = False
    child.state.take_data(parent.state.data)


def record_birth(db: Db, child: Task, parent: Task) -> None:
    if db.all("SELECT COUNT(*) AS born FROM tasks WHERE parent_id = ?", parent.id)[0]["born"] >= MAX_CHILDREN:
        raise BrokerError(422, "too_many_children", f"A task may have {MAX_CHILDREN} child tasks at most.")
    parent.state.changed_outside = True
    tasks.record(db, parent, events.new(EventType.TASK_SPAWNED, {"task_id": child.id}), is_intent=True)


def children(db: Db, scope: CallScope, ids: Sequence[str]) -> list[Child]:
    """Whatever data a child has touched, its parent has touched once it sees the result."""
    assert scope.task
    found = []
    for task_id in ids:
        row = db.one("SELECT * FROM tasks WHERE id = ? AND parent_id = ?", task_id, scope.task_id)
        if row is None:
            raise BrokerError(404, "task_not_found", f"{task_id} is not a child of this task.")
        result = events.data_at(db, task_id, row["result_seq"]) if row["result_seq"] else {}
        data = Task.from_row(row).state.data
        if objection := scope.objection_to(data):
            result = {"error": f"Its result is withheld, because of the data that it has touched. {objection.reason}"}
        else:
            scope.task.state.take_data(data)
        found.append(Child(task_id, row["status"], row["status"] in ENDED, result.get("output"), result.get("error")))
    return found


def follow(db: Db, task: Task, earlier_id: str, request: Json) -> None:
    """Gives a follow-up the data classes and the workspace rules of the task that it follows."""
    row = tasks.find(db, earlier_id) if earlier_id.isidentifier() else None
    earlier = Task.from_row(row) if row else None
    if not row or not earlier or _owner(earlier) != _owner(task):
        raise BrokerError(404, "task_not_found", f"follows: you have no task {earlier_id!r} in this team.")
    if row["status"] not in ENDED:
        raise BrokerError(409, "task_not_ended", "That task has not ended. Send it a message instead.")
    own = request.get("workspace", {})
    if own.get("git") or own.get("archive"):
        raise BrokerError(422, "invalid_request", "A follow-up keeps its workspace. Leave out `git` and `archive`.")
    source = tasks.workspace_source(db, earlier_id)[0].get("workspace") or {}
    if rules := {key: source[key] for key in ("environment", "read_only", "hidden") if key in source} | own:
        request["workspace"] = rules
    task.spec.teaches_routing = False
    task.state.take_data(earlier.state.data)


def earlier(db: Db, task_id: str) -> Earlier:
    row = tasks.find(db, task_id)
    assert row
    attempt_seq = Task.from_row(row).state.attempt_seq
    api, request, reply = last_call(db, task_id, attempt_seq, "main") or (None, {}, None)
    saved = events.latest(db, task_id, attempt_seq, EventType.ATTEMPT_CHECKPOINT)
    return Earlier(row["executor"], gist(db, task_id), api, request, reply, saved.data if saved else None)


def gist(db: Db, task_id: str | None) -> str:
    """What was asked and answered in a task and those before it."""
    exchanges: list[str] = []
    while task_id and len(exchanges) < MAX_FOLLOWED_IN_GIST and (row := tasks.find(db, task_id)):
        if row["erased"] == tasks.Erased.ALL:
            break
        request, result = tasks.submitted(db, task_id), events.data_at(db, task_id, row["result_seq"])
        answer = result.get("output") or f"(It ended as {row['stop_reason']}. {result.get('error') or ''})"
        exchanges.append(f"Earlier, you were asked:\n{prompt.task_input(request)}\n\nThe answer was:\n{answer}")
        task_id = request.get("follows")
    return "\n\n".join(reversed(exchanges))


def last_call(db: Db, task_id: str, after: int, purpose: str) -> tuple[Any, Json, Reply | None] | None:
    """The format, request and reply of the latest model call after an event."""
    requested = events.of_types(db, task_id, after, [EventType.MODEL_REQUESTED])
    last = next((event for event in reversed(requested) if event.data["purpose"] == purpose), None)
    if last is None:
        return None
    call_id = last.data["call_id"]
    replied = events.of_types(db, task_id, last.seq, [EventType.MODEL_REPLIED])
    replies = (Reply(call_id, event.data["reply"]) for event in replied if event.data["call_id"] == call_id)
    request = conversation.rebuild(requested, call_id)
    return last.data["api"], request, next(replies, None)


def _owner(task: Task) -> tuple[str, ...]:
    return task.principal, task.team, task.spec.on_behalf_of
