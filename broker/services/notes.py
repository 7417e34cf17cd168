"""People's side of what agents write down: a task's todos, and long-term memory."""

import orjson

from broker.errors import BrokerError
from broker.identity import Caller
from broker.journal import events, tasks
from broker.journal.events import EventType
from broker.ledger import audit
from broker.live import Live
from broker.policy import Actor
from broker.policy.roles import TEAM
from broker.schemas import Page, PageQuery
from broker.schemas.notes import MemoryView, Todos
from broker.services.authority import Authority
from broker.services.tasks import Tasks, deliver
from broker.store import Db, Row, Store, Where, marks
from broker.util import clock
from broker.util.jsontext import dumps


class Notes:
    def __init__(self, store: Store, live: Live, authority: Authority, tasks: Tasks) -> None:
        self._store, self._live, self._authority, self._tasks = store, live, authority, tasks

    async def todos(self, caller: Caller, task_id: str) -> Todos:
        await self._tasks.readable(caller, task_id)
        latest = await self._store.read(events.latest, task_id, 0, EventType.TASK_TODOS)
        return Todos(todos=latest.data["todos"] if latest else [])

    async def edit_todos(self, caller: Caller, task_id: str, edited: Todos) -> Todos:
        await self._tasks.steerable(caller, task_id)
        listed = edited.model_dump()

        def edit(db: Db) -> None:
            tasks.annotate(db, task_id, events.new(EventType.TASK_TODOS, listed | {"by": caller.principal}))
            deliver(db, caller, task_id, f"I have edited your todo list. It is now: {dumps(listed['todos'])}")

        await self._store.write(edit)
        return edited

    async def memories(self, caller: Caller, query: PageQuery) -> Page[MemoryView]:
        where = self._owned(caller).add("id < ?", query.cursor)
        sql = f"SELECT * FROM memories WHERE {where} ORDER BY id DESC LIMIT ?"
        rows = await self._store.report(lambda db: db.all(sql, *where.params, query.limit + 1))
        items = [_view(row) for row in rows[: query.limit]]
        return Page(items=items, next=items[-1].id if len(rows) > query.limit else None)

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
        teams = self._live.policy.standing(Actor(caller.principal, caller.groups)).teams
        owners = [caller.principal, *(TEAM + team for team in teams)]
        return Where().add(f"owner IN ({marks(owners)})", *owners)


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
