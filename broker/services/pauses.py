"""Stopping the model and tool calls of a person, a team or everyone, and letting them go on."""

from broker.errors import BrokerError, suggest
from broker.identity import Caller, pauses, people
from broker.journal import tasks, workload
from broker.ledger import audit
from broker.policy import names
from broker.runtime import Runtime, RuntimeRef
from broker.schemas import Page
from broker.schemas.pauses import PauseRequest, PauseView, UnpauseRequest
from broker.services.authority import Authority
from broker.store import Db, Store
from broker.util import clock
from broker.util.redaction import refuse_secrets


class Pauses:
    """All of it needs `admin tasks`. Each answer lists the pauses that are then in force."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def in_force(self, caller: Caller) -> Page[PauseView]:
        await self._authority.require(caller, "admin", "tasks")
        return await self._listed()

    async def pause(self, caller: Caller, request: PauseRequest) -> Page[PauseView]:
        await self._authority.require(caller, "admin", "tasks")
        refuse_secrets({"reason": request.reason})
        subject = _spelt(request.subject)
        await self._store.write(_pause, self._runtime_ref.current, subject, caller.principal, request.reason)
        return await self._listed()

    async def unpause(self, caller: Caller, request: UnpauseRequest) -> Page[PauseView]:
        await self._authority.require(caller, "admin", "tasks")
        await self._store.write(_unpause, _spelt(request.subject), caller.principal)
        return await self._listed()

    async def _listed(self) -> Page[PauseView]:
        """This node obeys a change before it answers. The others hear of it as it is committed."""
        rows = await pauses.refresh(self._store, self._runtime_ref.pauses)
        return Page(
            items=[
                PauseView(
                    subject=r["subject"], reason=r["reason"] or None, by=r["paused_by"], at=clock.to_iso(r["at_ms"])
                )
                for r in rows
            ]
        )


def _spelt(subject: str) -> str:
    try:
        return names.subject(subject.strip())
    except ValueError as error:
        raise BrokerError(422, "invalid_request", f"for: {error}") from None


def _pause(db: Db, runtime: Runtime, subject: str, by: str, reason: str) -> None:
    """A misspelt name would stop nobody, while the admin believed that it had."""
    roles, oidc = runtime.policy.roles, runtime.config.oidc
    known = {"*", *roles.names, *(member for member in roles.members if "*" not in member)}
    known.update(role for given in (oidc.groups.values() if oidc else ()) for role in given)
    has_key = db.one("SELECT 1 AS found FROM api_keys WHERE principal = ? LIMIT 1", subject)
    if not (subject in known or has_key or people.find(db, subject)):
        raise BrokerError(422, "invalid_request", f"for: nobody is or holds {subject!r}. {suggest(subject, known)}")
    pauses.add(db, subject, by, reason)
    audit.record_admin(db, by, "pause", subject, {"reason": reason})


def _unpause(db: Db, subject: str, by: str) -> None:
    if not pauses.remove(db, subject):
        paused = ", ".join(row["subject"] for row in pauses.in_force(db))
        rest = f"These are: {paused}." if paused else "Nothing is."
        raise BrokerError(404, "not_paused", f"{subject!r} is not paused. {rest}")
    audit.record_admin(db, by, "unpause", subject, {})
    for task_id in workload.paused(db):
        tasks.wake(db, task_id)
