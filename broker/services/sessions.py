"""Sessions, as far as a caller may read them. Their costs go with `read spend`, and their calls with `read tasks`."""

from broker.errors import BrokerError
from broker.identity import Caller
from broker.journal import approvals
from broker.policy.roles import TEAM
from broker.schemas import Page
from broker.schemas.sessions import JudgedCall, JudgedCallQuery, SessionQuery, SessionView
from broker.services.authority import Authority
from broker.store import Db, Row, Store, Where, marks
from broker.util import clock
from broker.util.jsontext import loads
from broker.util.money import to_usd

# Arguments can be whole files, so a page ends early once it is large.
MAX_PAGE_CHARS = 8 * 2**20


class Sessions:
    """The agents that the broker did not start."""

    def __init__(self, store: Store, authority: Authority) -> None:
        self._store, self._authority = store, authority

    async def page(self, caller: Caller, query: SessionQuery) -> Page[SessionView]:
        """Newest first."""
        where = (await self._visible(caller)).add("team = ?", query.team and query.team.removeprefix(TEAM))
        for column in ("principal", "name", "client", "repo"):
            where.add(f"{column} = ?", getattr(query, column))
        if query.cursor:
            started_ms, _, id = query.cursor.partition(":")
            where.add("(started_ms, id) < (?, ?)", int(started_ms), id)
        sql = f"SELECT * FROM agent_sessions WHERE {where} ORDER BY started_ms DESC, id DESC LIMIT ?"
        found = await self._store.report(lambda db: db.all(sql, *where.params, query.limit + 1))
        rows = found[: query.limit]
        cursor = f"{rows[-1]['started_ms']}:{rows[-1]['id']}" if len(found) > len(rows) else None
        return Page(items=[*map(_view, rows)], next=cursor)

    async def get(self, caller: Caller, session_id: str) -> SessionView:
        where = (await self._visible(caller)).add("id = ?", session_id if session_id.isidentifier() else "")
        row = await self._store.read(lambda db: db.one(f"SELECT * FROM agent_sessions WHERE {where}", *where.params))
        if row is None:
            raise BrokerError(404, "session_not_found", f"There is no session {session_id[:100]!r} for you.")
        return _view(row)

    def may_see_calls(self, caller: Caller, session: SessionView) -> bool:
        is_own = session.principal == caller.principal
        return is_own or self._authority.decide(caller, "read", f"tasks/{session.team or ''}").allowed

    async def calls(self, caller: Caller, session_id: str, query: JudgedCallQuery) -> Page[JudgedCall]:
        """Newest first."""
        session = await self.get(caller, session_id)
        if not self.may_see_calls(caller, session):
            await self._authority.require(caller, "read", f"tasks/{session.team or ''}")
        return await self._store.report(_calls, session, query)

    async def _visible(self, caller: Caller) -> Where:
        parts = [
            part for records in ("spend", "tasks") for part in await self._authority.visible_parts(caller, records)
        ]
        teams = sorted({team for column, values in parts if column == "team" for team in values})
        if not teams:
            return Where().add("principal = ?", caller.principal)
        # The `||` keeps the planner on the index by time.
        return Where().add(f"principal || '' = ? OR team IN ({marks(teams)})", caller.principal, *teams)


def _view(row: Row) -> SessionView:
    return SessionView(
        **{name: row[name] for name in ("id", "name", "principal", "model_calls")},
        **{name: row[name] or None for name in ("team", "client", "repo")},
        started_at=clock.to_iso(row["started_ms"]),
        last_call_at=clock.to_iso(row["last_ms"]),
        cost_usd=to_usd(row["cost"]),
    )


def _calls(db: Db, session: SessionView, query: JudgedCallQuery) -> Page[JudgedCall]:
    # A partial index serves only a query that repeats its condition.
    where = Where().add("session = ? AND session <> ''", session.name).add("seq < ?", query.cursor or None)
    where.add("principal = ? AND team = ?", session.principal, session.team or "").add("effect || '' = ?", query.effect)
    sql = f"SELECT seq, at_ms, object, effect, rule FROM audit WHERE {where} ORDER BY seq DESC LIMIT ?"
    items, size = list[JudgedCall](), 0
    for row in db.all(sql, *where.params, query.limit + 1):
        if len(items) == query.limit or size > MAX_PAGE_CHARS:
            return Page(items=items, next=str(items[-1].seq))
        text = db.all("SELECT facts FROM audit WHERE seq = ?", row["seq"])[0]["facts"]
        facts, size = loads(text), size + len(text)
        items.append(
            JudgedCall(
                seq=row["seq"],
                at=clock.to_iso(row["at_ms"]),
                tool=row["object"].removeprefix("tool/"),
                args=facts.get("args"),
                effect=row["effect"],
                rule=row["rule"] or None,
                approval_id=(approval_id := facts.get("approval_id")),
                approval_status=approval_id and approvals.status_of(db, approval_id),
            )
        )
    return Page(items=items)
