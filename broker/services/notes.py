"""People's side of what agents write down: a task's todos, and long-term memory."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from difflib import SequenceMatcher, get_close_matches

import orjson

from broker.errors import BrokerError
from broker.events import TodosSet
from broker.executor import Json
from broker.identity import Caller
from broker.journal import events, tasks
from broker.ledger import audit
from broker.policy import Actor
from broker.policy.roles import TEAM
from broker.runtime import RuntimeRef
from broker.schemas import Page, PageQuery, page_of
from broker.schemas.notes import MAX_TODOS, MemoryView, Todos
from broker.services.authority import Authority
from broker.services.tasks import Tasks, deliver
from broker.store import Db, Row, Store, Where, marks
from broker.util import clock
from broker.util.jsontext import dumps

TodoKey = tuple[str, int]
# A rewording has half of its text in common with one of the few todos that stood there.
LIKENESS, NEIGHBOURS = 0.5, 3


class Notes:
    """Todos and memories, as far as a caller may see and edit them."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority, tasks: Tasks) -> None:
        self._store, self._runtime_ref, self._authority, self._tasks = store, runtime_ref, authority, tasks

    async def todos(self, caller: Caller, task_id: str) -> Todos:
        await self._tasks.readable(caller, task_id)
        latest = await self._store.read(lambda db: events.latest(db, task_id, 0, TodosSet))
        return Todos.model_validate(
            {"todos": latest.todos, "version": latest.seq} if latest else {"todos": [], "version": 0}
        )

    async def edit_todos(self, caller: Caller, task_id: str, edited: Todos) -> Todos:
        await self._tasks.steerable(caller, task_id)

        def edit(db: Db) -> Todos:
            todos = _merged(edited, events.of_kinds(db, task_id, 0, TodosSet))
            version = tasks.annotate(db, task_id, TodosSet(todos, caller.principal))
            deliver(db, caller, task_id, f"I have edited your todo list. It is now: {dumps(todos)}", may_answer=False)
            return Todos.model_validate({"todos": todos, "version": version})

        return await self._store.write(edit)

    async def memories(self, caller: Caller, query: PageQuery) -> Page[MemoryView]:
        where = self._owned(caller).add("id < ?", query.cursor)
        sql = f"SELECT * FROM memories WHERE {where} ORDER BY id DESC LIMIT ?"
        rows = await self._store.report(lambda db: db.all(sql, *where.params, query.limit + 1))
        return page_of(rows, query.limit, _view, lambda memory: memory.id)

    async def forget(self, caller: Caller, memory_id: str) -> MemoryView:
        where = self._owned(caller).add("id = ?", memory_id if memory_id.isidentifier() else "")

        def forget(db: Db) -> MemoryView:
            row = db.one(f"DELETE FROM memories WHERE {where} RETURNING *", *where.params)
            if row is None:
                raise BrokerError(404, "memory_not_found", f"There is no memory {memory_id[:100]!r} of yours.")
            audit.record_admin(db, caller.principal, "memories.delete", memory_id, {})
            return _view(row)

        return await self._store.write(forget)

    def _owned(self, caller: Caller) -> Where:
        """One's own and one's teams', which is all that one's tasks could recall. `admin tasks` has them all."""
        if self._authority.decide(caller, "admin", "tasks").allowed:
            return Where()
        teams = self._runtime_ref.current.policy.standing(Actor(caller.principal, caller.groups)).teams
        owners = [caller.principal, *(TEAM + team for team in teams)]
        return Where().add(f"owner IN ({marks(owners)})", *owners)


def _merged(edited: Todos, history: Sequence[TodosSet]) -> list[Json]:
    """The edit, with what the agent has changed since the editor read the list."""
    wanted = _statuses(todo.model_dump() for todo in edited.todos)
    now = _statuses(history[-1].todos if history else ())
    if edited.version is None:
        # Nothing says what the editor saw, so only what is certain is kept: work that is done.
        was = _rewordings(now, wanted)
        merged = {key: "done" if now.get(was.get(key, key)) == "done" else status for key, status in wanted.items()}
    else:
        then = _statuses(next((version.todos for version in history if version.seq == edited.version), ()))
        was, merged = _rewordings(then, wanted), {}
        for key, status in wanted.items():
            if then.get(old := was.get(key, key)) != status:
                merged[key] = status
            elif old in now or key in was:
                merged[key] = now.get(old, status)
        merged |= {key: status for key, status in now.items() if key not in then and key not in wanted}
    return [{"text": text, "status": status} for (text, _), status in merged.items()][:MAX_TODOS]


def _rewordings(before: Collection[TodoKey], after: Collection[TodoKey]) -> dict[TodoKey, TodoKey]:
    """By its new key, each todo that was replaced by one much like it. Any other in its place is new work."""
    old, new, found = list(before), list(after), {}
    for change, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        gone = {key[0]: key for key in old[old_start:old_end] if change == "replace" and key not in after}
        for key in new[new_start:new_end]:
            if key not in before and (close := get_close_matches(key[0], list(gone)[:NEIGHBOURS], 1, LIKENESS)):
                found[key] = gone.pop(close[0])
    return found


def _statuses(todos: Iterable[Json]) -> dict[TodoKey, str]:
    """A todo is known by its text and, since a step can come twice, by how often that has come so far."""
    seen, statuses = Counter[str](), {}
    for todo in todos:
        seen[todo["text"]] += 1
        statuses[todo["text"], seen[todo["text"]]] = todo["status"]
    return statuses


def _view(row: Row) -> MemoryView:
    return MemoryView(
        id=row["id"],
        team=row["owner"].removeprefix(TEAM) if row["owner"].startswith(TEAM) else None,
        principal=row["principal"],
        text=row["text"],
        reason=row["reason"],
        data=orjson.loads(row["data"]),
        task_id=row["task_id"],
        created_at=clock.to_iso(row["created_ms"]),
    )
