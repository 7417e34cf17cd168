"""The tasks table. Only this package has SQL on it: `search` for lists, and `workload` for what is to be run."""

import logging
from collections.abc import Iterable, Sequence
from enum import IntEnum

import msgspec

from broker.errors import BrokerError
from broker.events import (
    AttemptResumed,
    Event,
    ModelRequested,
    TaskEnded,
    TaskFollowed,
    TaskMessage,
    TaskSubmitted,
    TaskWaiting,
)
from broker.executor import Json
from broker.identity import teams
from broker.journal import archives, events, index, outbox
from broker.store import Db, Row, marks
from broker.tasks.state import Task, TaskSpec, TaskState
from broker.util import clock
from broker.util.jsontext import dumps

log = logging.getLogger(__name__)

# Topics of notices, each about one task.
QUEUED = "queued"
PAUSED = "paused"
"""It has ended or is waiting."""
CANCELLING = "cancelling"
TAKEN_OVER = "taken_over"
"""Its last owner may still be working on it."""
WOKEN = "woken"
"""Something arrived for it while it was running."""
ABANDONED = "abandoned"
"""It ended between two runs, so its executor has not heard of that."""

TITLE_CHARS = 120
_read_spec = msgspec.json.Decoder(TaskSpec).decode
_read_state = msgspec.json.Decoder(TaskState).decode
_NOT_WAITING = "waiting_for = NULL, waiting_seq = NULL, expires_ms = NULL"
_SAVE = "UPDATE tasks SET last_seq = last_seq + ?, state = ? WHERE id = ? AND epoch = ? AND cancelling <= ?"
_SAVE_IF_UNCHANGED = f"{_SAVE} AND last_seq = ? AND message_seq = ?"

SHOWN_STATUS = "CASE WHEN waiting_for IS NULL THEN status ELSE 'waiting' END"
"""The status that callers see. See `stay`."""
FAMILY = (
    "WITH RECURSIVE family (id) AS (SELECT id FROM tasks WHERE id = ? "
    "UNION ALL SELECT tasks.id FROM tasks JOIN family ON tasks.parent_id = family.id) SELECT id FROM family"
)
"""A subquery: the ids of one task and of all its descendants."""
OF_PRINCIPALS = "SELECT id FROM tasks WHERE principal IN ({})"


class Erased(IntEnum):
    """How much of an ended task has been removed."""

    NOTHING = 0
    WORKSPACE = 1
    ALL = 2


class OwnershipLost(BrokerError):
    """A write by someone who no longer owns the task."""

    def __init__(self) -> None:
        super().__init__(409, "task_not_running", "The task has been cancelled, or has gone on elsewhere.")


# Reading.


def from_row(row: Row) -> Task:
    """Passes over fields that it does not know. A row that makes no sense gives a task that can only fail."""
    try:
        spec, state = _read_spec(row["spec"]), _read_state(row["state"])
    except (ValueError, TypeError):
        log.error("a task's stored state cannot be read", extra={"task_id": row["id"]})
        spec, state = TaskSpec(groups=[], labels={}, max_cost=0, max_steps=0, timeout_s=0), TaskState("damaged")
    return Task(row["id"], row["principal"], row["team"], row["kind"], row["executor"], spec, state, row["epoch"])


def state_as_stored(state: TaskState) -> str:
    return msgspec.json.encode(state).decode()


def lane(task: Task) -> str:
    """Who takes turns when tasks have to wait: each team, and each caller that has none."""
    return f"team:{task.team}" if task.team else task.principal


def find(db: Db, task_id: str) -> Row | None:
    return db.one("SELECT * FROM tasks WHERE id = ?", task_id)


def with_results(db: Db, task_ids: Sequence[str]) -> list[Row]:
    """Newest first, each with what it has `spent`, and the data of its result or of its wait as `latest`."""
    return db.all(
        f"SELECT tasks.*, {SHOWN_STATUS} AS shown_status, balances.spent, balances.estimated, events.data AS latest, "
        "pulls.url AS pull_url, pulls.state AS pull_state FROM tasks "
        "LEFT JOIN pull_requests AS pulls ON pulls.id = tasks.pull_request_id "
        "LEFT JOIN balances ON balances.account = tasks.id "
        "LEFT JOIN events ON events.task_id = tasks.id AND events.seq = COALESCE(tasks.result_seq, tasks.waiting_seq) "
        f"WHERE tasks.id IN ({marks(task_ids)}) ORDER BY tasks.id DESC",
        *task_ids,
    )


def keyed_between(db: Db, principal: str, first_key: str, last_key: str) -> list[Row]:
    sql = "SELECT id, idempotency_key FROM tasks WHERE principal = ? AND idempotency_key BETWEEN ? AND ?"
    return db.all(sql, principal, first_key, last_key)


def set_idempotency_key(db: Db, task_id: str, key: str | None) -> None:
    db.run("UPDATE tasks SET idempotency_key = ? WHERE id = ?", key, task_id)


def by_idempotency_key(db: Db, principal: str, key: str) -> Row | None:
    return db.one("SELECT id, request_hash FROM tasks WHERE principal = ? AND idempotency_key = ?", principal, key)


def submitted(db: Db, task_id: str) -> Json:
    return events.at(db, task_id, 1, TaskSubmitted).data


def result(db: Db, row: Row) -> TaskEnded | None:
    """None until the task has ended, and once it has been erased."""
    has_result = row["result_seq"] and row["erased"] != Erased.ALL
    return events.at(db, row["id"], row["result_seq"], TaskEnded) if has_result else None


def workspace_source(db: Db, task_id: str) -> tuple[Json, str]:
    """The request and the snapshot from which a task's workspace is read."""
    request, row = submitted(db, task_id), find(db, task_id)
    if row is None or row["erased"]:
        detail = f"The workspace of {task_id} was removed after retention.workspace_days. Submit a new task."
        raise BrokerError(410, "workspace_removed", detail)
    return request, from_row(row).state.snapshot


def message_seq_and_spent(db: Db, task_id: str) -> tuple[int, int, int]:
    """The third is the estimated part of the second."""
    query = "SELECT message_seq, spent, estimated FROM tasks LEFT JOIN balances ON account = id WHERE id = ?"
    [row] = db.all(query, task_id)
    return row["message_seq"], row["spent"] or 0, row["estimated"] or 0


def messages_from_people(db: Db, task_id: str, after: int = 0) -> list[TaskMessage]:
    return [message for message in events.of_kinds(db, task_id, after, TaskMessage) if message.attempt is None]


def unread(db: Db, task: Task) -> list[str]:
    """People's messages that have not reached the agent's model."""
    read_to = max(task.state.inbox_seq, task.state.shown_seq)
    # An agent may take a message from its inbox, and then be stopped before it can tell its model.
    if last_call := events.latest(db, task.id, task.state.attempt_seq, ModelRequested):
        read_to = min(read_to, last_call.seq)
    return [message.text for message in messages_from_people(db, task.id, read_to)]


def children(db: Db, task_id: str) -> list[Row]:
    """Each with what it has `spent`, and the part of that which is `estimated`."""
    query = "SELECT tasks.*, spent, estimated FROM tasks LEFT JOIN balances ON account = id WHERE parent_id = ?"
    return db.all(query, task_id)


def ended_before(db: Db, before_ms: int, states: Sequence[Erased], limit: int) -> list[str]:
    sql = f"SELECT id FROM tasks WHERE erased IN ({marks(states)}) AND ended_ms < ? LIMIT ?"
    return [row["id"] for row in db.all(sql, *map(int, states), before_ms, limit)]


# The owner's writes. `TaskWriter` makes them.


def claim(db: Db, row: Row) -> Task:
    db.run(f"UPDATE tasks SET status = 'running', epoch = epoch + 1, woken = 0, {_NOT_WAITING} WHERE id = ?", row["id"])
    task = from_row(row)
    task.epoch += 1
    if row["requeued_ms"]:
        tell_origin(db, task, AttemptResumed.type)
    return task


def place(db: Db, row: Row, node: str) -> None:
    """In a cluster, says which node has claimed the task."""
    db.run("UPDATE tasks SET node = ? WHERE id = ?", node, row["id"])
    if row["status"] == "running":
        db.announce(TAKEN_OVER, row["id"])


def disown(db: Db, task_ids: Iterable[str], node: str) -> None:
    db.many("UPDATE tasks SET node = NULL WHERE id = ? AND node = ?", [(task_id, node) for task_id in task_ids])


def save(db: Db, task: Task, new_events: int, known: tuple[int, int], *, is_intent: bool) -> tuple[int, int]:
    """Returns the number of the last event, with room made for the new ones, and that of the last message.

    `known` is what it returned last. That holds unless someone else has written, and reading it back is slow.
    """
    values = new_events, state_as_stored(task.state), task.id, task.epoch, 0 if is_intent else 1
    if db.run(_SAVE_IF_UNCHANGED, *values, *known):
        return known[0] + new_events, known[1]
    if row := db.one(f"{_SAVE} RETURNING last_seq, message_seq", *values):
        return row["last_seq"], row["message_seq"]
    raise OwnershipLost


def requeue(db: Db, task: Task) -> None:
    changes = f"status = 'queued', requeued_ms = ?, executor = ?, epoch = epoch + 1, {_NOT_WAITING}"
    db.run(f"UPDATE tasks SET {changes} WHERE id = ?", clock.now_ms(), task.executor, task.id)
    db.announce(QUEUED, task.id)


def park(db: Db, task: Task, waiting: TaskWaiting, seq: int, expires_ms: int) -> None:
    [row] = db.all(
        "UPDATE tasks SET status = 'waiting', epoch = epoch + 1, waiting_for = ?, waiting_seq = ?, expires_ms = ? "
        "WHERE id = ? RETURNING woken, cancelling",
        waiting.waiting_for,
        seq,
        expires_ms,
        task.id,
    )
    # What it waits for may have come as it stopped. An answer cannot have, since nobody had seen the question.
    if row["cancelling"] or (row["woken"] and waiting.waiting_for != "input"):
        wake(db, task.id, ends_question=True)
    else:
        _paused(db, task, waiting)


def stay(db: Db, task: Task, waiting: TaskWaiting, seq: int) -> None:
    """Callers see it waiting, as after `park`, but its row stays `running`, with its owner and its slot."""
    db.run("UPDATE tasks SET waiting_for = ?, waiting_seq = ? WHERE id = ?", waiting.waiting_for, seq, task.id)
    _paused(db, task, waiting)


def end_stay(db: Db, task_id: str) -> None:
    db.run(f"UPDATE tasks SET {_NOT_WAITING} WHERE id = ? AND status = 'running' AND waiting_for IS NOT NULL", task_id)


def end(db: Db, task: Task, ended: TaskEnded, seq: int) -> None:
    db.run(
        "UPDATE tasks SET status = ?, stop_reason = ?, outcome = ?, ended_ms = ?, result_seq = ?, epoch = epoch + 1, "
        f"{_NOT_WAITING} WHERE id = ?",
        ended.status,
        ended.stop_reason,
        ended.outcome,
        clock.now_ms(),
        seq,
        task.id,
    )
    _paused(db, task, ended)


def _paused(db: Db, task: Task, how: TaskWaiting | TaskEnded) -> None:
    db.announce(PAUSED, task.id)
    if task.spec.has_webhook:
        outbox.add(db, outbox.TASK_TARGET + task.principal, how.type, {"id": task.id})
    tell_origin(db, task, how.type)


def tell_origin(db: Db, task: Task, topic: str) -> None:
    if task.spec.origin:
        outbox.add(db, task.spec.origin, topic, {"id": task.id})


# Writes from outside, which need no claim.


def create(db: Db, task: Task, request: Json, idempotency_key: str | None, request_hash: str | None) -> None:
    columns = {
        "id": task.id,
        "created_ms": clock.now_ms(),
        "principal": task.principal,
        "on_behalf_of": task.spec.on_behalf_of or None,
        "team": task.team,
        "lane": lane(task),
        "kind": task.kind,
        "title": _gist(task, request)[:TITLE_CHARS].replace("\0", " "),
        "executor": task.executor,
        "spec": dumps(task.spec),
        "state": state_as_stored(task.state),
        "idempotency_key": idempotency_key,
        "request_hash": request_hash,
        "parent_id": task.parent_id,
        "pull_request_id": request.get("delivery", {}).get("id"),
        "status": "queued",
        "last_seq": 1,
    }
    db.run(f"INSERT INTO tasks ({', '.join(columns)}) VALUES ({marks([*columns])})", *columns.values())
    events.insert(db, task.id, 1, [TaskSubmitted(request)])
    index.add_labels(db, task.id, task.spec.labels)
    teams.note(db, task.team)
    tell_origin(db, task, TaskSubmitted.type)
    db.announce(QUEUED, task.id)


def _gist(task: Task, request: Json) -> str:
    if text := request.get("input"):
        return str(text)
    texts = ", ".join(value for value in request.get("fields", {}).values() if isinstance(value, str))
    return f"{task.kind}: {texts}" if texts else task.kind


def annotate(db: Db, task_id: str, event: Event) -> int:
    """Appends an event, and returns its number."""
    [row] = db.all("UPDATE tasks SET last_seq = last_seq + 1 WHERE id = ? RETURNING last_seq", task_id)
    last_seq: int = row["last_seq"]
    events.insert(db, task_id, last_seq, [event])
    return last_seq


def post(db: Db, task_id: str, message: TaskMessage) -> int:
    """Puts a message in the task's inbox."""
    seq = annotate(db, task_id, message)
    db.run("UPDATE tasks SET message_seq = ? WHERE id = ?", seq, task_id)
    return seq


def wake(db: Db, task_id: str, *, ends_question: bool = False) -> None:
    """Has a task look again at what it waits for. A needless wake is harmless, and leaves a question open."""
    undisturbed = "'operator'" if ends_question else "'operator', 'input'"
    requeued = db.run(
        f"UPDATE tasks SET status = 'queued', requeued_ms = ?, {_NOT_WAITING} "
        f"WHERE id = ? AND status = 'waiting' AND waiting_for NOT IN ({undisturbed})",
        clock.now_ms(),
        task_id,
    )
    if not requeued:
        db.run("UPDATE tasks SET woken = 1 WHERE id = ?", task_id)
        end_stay(db, task_id)
    db.announce(QUEUED if requeued else WOKEN, task_id)


def ask_to_cancel(db: Db, task_id: str) -> None:
    db.run("UPDATE tasks SET cancelling = 1 WHERE id = ?", task_id)
    end_stay(db, task_id)
    db.announce(CANCELLING, task_id)


def set_feedback(db: Db, task_id: str, feedback: Json) -> None:
    db.run("UPDATE tasks SET feedback = ? WHERE id = ?", dumps(feedback), task_id)


def set_snapshot(db: Db, row: Row, name: str) -> None:
    """For a store that no server is using."""
    state = msgspec.structs.replace(from_row(row).state, snapshot=name)
    db.run("UPDATE tasks SET state = ? WHERE id = ?", state_as_stored(state), row["id"])


def hold_for_operator(db: Db, reason: str) -> int:
    """Parks every unfinished task until `release`, and returns their number."""
    rows = db.all("SELECT id, status FROM tasks WHERE ended_ms IS NULL AND COALESCE(waiting_for, '') <> 'operator'")
    for row in rows:
        seq = annotate(db, row["id"], TaskWaiting("operator", {"reason": reason, "was": row["status"]}))
        db.run(
            "UPDATE tasks SET status = 'waiting', waiting_for = 'operator', waiting_seq = ?, expires_ms = NULL, "
            "epoch = epoch + 1 WHERE id = ?",
            seq,
            row["id"],
        )
    return len(rows)


def release(db: Db, task_id: str) -> bool:
    """Says whether the task was waiting for an operator."""
    row = find(db, task_id)
    if row is None or row["waiting_for"] != "operator":
        return False
    # One that was running is taken over as after a crash, which not every executor survives.
    was_running = events.at(db, task_id, row["waiting_seq"], TaskWaiting).detail["was"] == "running"
    sql = f"UPDATE tasks SET status = ?, requeued_ms = ?, {_NOT_WAITING} WHERE id = ?"
    db.run(sql, "running" if was_running else "queued", clock.now_ms(), task_id)
    db.announce(QUEUED, task_id)
    return True


def forget_payloads(db: Db, task_id: str, erased: Event) -> None:
    """The ids of its follow-ups stay, so that an erasure can still reach their copies."""
    db.run("DELETE FROM events WHERE task_id = ? AND type <> ?", task_id, TaskFollowed.type)
    archives.let_go_if_any(db, task_id)
    db.run("UPDATE tasks SET title = '', result_seq = ? WHERE id = ?", annotate(db, task_id, erased), task_id)


def mark_erased(db: Db, task_ids: Sequence[str], state: Erased) -> None:
    sql = f"UPDATE tasks SET erased = ? WHERE erased < ? AND id IN ({marks(task_ids)})"
    db.run(sql, int(state), int(state), *task_ids)
