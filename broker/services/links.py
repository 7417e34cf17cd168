"""Linking one's accounts at forges and in Slack, and whose authority a linked account has."""

from broker.config.integrations import SLACK
from broker.errors import BrokerError, suggest
from broker.identity import Caller, keys, links, people
from broker.runtime import RuntimeRef
from broker.schemas import Page
from broker.schemas.links import LinkQuery, LinkRequest, LinkView
from broker.services.authority import Authority
from broker.store import Db, Row, Store
from broker.util import clock


class Links:
    """Linked accounts, as far as a caller may see and change them."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    @property
    def _mentions(self) -> dict[str, str]:
        """How the broker is addressed at each service that sends it events."""
        config = self._runtime_ref.current.config
        mentions = {name: forge.mention for name, forge in config.forges.items() if forge.webhook_secret}
        return mentions | ({SLACK: config.slack.mention} if config.slack else {})

    async def list(self, caller: Caller, query: LinkQuery) -> Page[LinkView]:
        known = await self._store.read(links.of_person, await self._authority.acting_on(caller, query.principal))
        return Page(items=[_view(service, known.get(service)) for service in self._mentions])

    async def begin(self, caller: Caller, service: str, request: LinkRequest) -> LinkView:
        if service not in self._mentions:
            detail = f"There is no service {service[:100]!r} that sends events. {suggest(service, self._mentions)}"
            raise BrokerError(404, "no_such_service", detail)
        team, name = self._authority.scope_of(caller, request.team).actor.team or None, request.name.removeprefix("@")
        code = await self._store.write(links.begin, service, caller, team, name)
        return LinkView(service=service, name=name, linked_at=None, proof=f"{self._mentions[service]} link {code}")

    async def end(self, caller: Caller, service: str, query: LinkQuery) -> LinkView:
        person = await self._authority.acting_on(caller, query.principal)
        await self._store.write(links.remove, service, person, by=caller.principal)
        return _view(service, None)

    async def caller(self, service: str, account_id: str) -> Caller | None:
        """None for a stranger. Raises `BrokerError` for someone who could no longer sign in."""
        link = await self._store.read(links.owner, service, account_id)
        return await self.as_of_now(link["principal"], link["team"]) if link else None

    async def as_of_now(self, principal: str, team: str | None) -> Caller:
        def groups(db: Db) -> tuple[str, ...]:
            if principal.startswith(people.PREFIX):
                return tuple(people.groups_of(db, principal, self._runtime_ref.current.config.oidc))
            if not any(key["status"] == "active" for key in keys.listing(db, principal)):
                raise BrokerError(403, "sign_in_needed", f"{principal} has no valid key any more.")
            return ()

        return Caller(principal, await self._store.read(groups), team=team)


def _view(service: str, row: Row | None) -> LinkView:
    if row and row["account_id"]:
        return LinkView(service=service, name=row["name"], linked_at=clock.to_iso(row["at_ms"]))
    return LinkView(service=service, name=None, linked_at=None)
