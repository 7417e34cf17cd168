"""Child tasks, which work for their parent under its limits."""

from collections.abc import Sequence

from pydantic import ValidationError

from broker.errors import BrokerError, describe
from broker.events import ChildSpawned
from broker.executor import Child, Json
from broker.journal import tasks
from broker.journal.writer import TaskWriter
from broker.schemas.tasks import ENDED, TaskRequest
from broker.scope import CallScope
from broker.store import Db
from broker.tasks.state import Task, Touched, apply

MAX_DEPTH = 3
MAX_CHILDREN = 100


def request_for(parent: Task, asked: Json) -> TaskRequest:
    """Whatever an agent asks for, a child has its parent's payers."""
    payers = {
        "team": parent.team or None,
        "labels": parent.spec.labels,
        "on_behalf_of": parent.spec.on_behalf_of or None,
    }
    try:
        return TaskRequest.model_validate(asked | payers)
    except ValidationError as error:
        raise BrokerError(422, "invalid_request", describe(error)) from None


def adopt(child: Task, writer: TaskWriter) -> None:
    """A child has its parent's restrictions as well as its own, and spends from every ancestor's limit."""
    parent = writer.task
    spec, inherited = child.spec, parent.spec
    if len(inherited.ancestors) >= MAX_DEPTH:
        raise BrokerError(422, "too_deep", f"Child tasks go {MAX_DEPTH} levels deep at most. Do this work yourself.")
    spec.ancestors = [(parent.id, inherited.max_cost), *inherited.ancestors]
    spec.tool_lists += inherited.tool_lists
    spec.max_cost = min(spec.max_cost, inherited.max_cost)
    spec.max_steps = min(spec.max_steps, max(inherited.max_steps - parent.state.steps, 1))
    spec.timeout_s = min(spec.timeout_s, max(inherited.timeout_s - writer.active_ms() / 1000, 1))
    spec.teaches_routing = False
    child.state = apply(child.state, Touched(data=parent.state.data))


def record_birth(db: Db, child: Task, parent: TaskWriter) -> None:
    if len(tasks.children(db, parent.task.id)) >= MAX_CHILDREN:
        raise BrokerError(422, "too_many_children", f"A task may have {MAX_CHILDREN} child tasks at most.")
    parent.record(db, ChildSpawned(child.id), is_intent=True)


def results(db: Db, scope: CallScope, ids: Sequence[str]) -> list[Child]:
    """Whatever data a child has touched, its parent has touched once it sees the result."""
    assert scope.writer
    found = []
    for task_id in ids:
        row = tasks.find(db, task_id)
        if row is None or row["parent_id"] != scope.task_id:
            raise BrokerError(404, "task_not_found", f"{task_id} is not a child of this task.")
        ended, data = tasks.result(db, row), tasks.from_row(row).state.data
        output, error = (ended.output, ended.error) if ended else (None, None)
        if objection := scope.objection_to(data):
            output, error = None, f"Its result is withheld, because of the data that it has touched. {objection.reason}"
        else:
            scope.writer.note(Touched(data=data))
        found.append(Child(task_id, row["status"], row["status"] in ENDED, output, error))
    return found
