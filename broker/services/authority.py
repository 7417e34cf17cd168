"""Who a credential belongs to, and what they may do outside a task."""

from typing import Any

from broker.errors import BrokerError
from broker.identity import Caller, keys, teams
from broker.ledger import audit
from broker.live import Live
from broker.policy import Actor, Decision
from broker.scope import Scope
from broker.store import Store, Where, marks


class Authority:
    def __init__(self, store: Store, live: Live) -> None:
        self._store = store
        self._live = live

    async def authenticate(self, credential: str) -> Caller:
        if caller := await self._store.read(keys.holder, credential):
            return caller
        detail = "Send a valid key as `Authorization: Bearer KEY`. An admin makes one with `broker keys create`."
        raise BrokerError(401, "unauthenticated", detail)

    def decide(self, caller: Caller, action: str, object: str, **facts: Any) -> Decision:
        return Scope(self._live, Actor(caller.principal, caller.groups)).decide(action, object, **facts)

    async def require(self, caller: Caller, action: str, object: str, **facts: Any) -> None:
        """Records the decision, unless it only allows a read."""
        decision = self.decide(caller, action, object, **facts)
        if action != "read" or not decision.allowed:
            await self._store.write(audit.record_decisions, "", decision)
        if not decision.allowed:
            raise decision.refusal()

    async def visible(self, caller: Caller, records: str) -> Where:
        """Narrows rows with a `principal` and a `team` to the caller's own, and those of teams that they may read."""
        known = await self._store.read(teams.names)
        readable = [team for team in known if self.decide(caller, "read", f"{records}/{team}").allowed]
        if not readable:
            return Where().add("principal = ?", caller.principal)
        if len(readable) < len(known):
            return Where().add(f"principal = ? OR team IN ({marks(readable)})", caller.principal, *readable)
        # A team that appears meanwhile must not slip in. The `||` keeps the planner off the index by team.
        return Where().add(f"team || '' IN ({marks(readable)})", *readable)
