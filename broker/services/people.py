"""Who uses the broker, and where they are signed in."""

from broker.errors import BrokerError
from broker.identity import Caller, keys, people, sign_ins
from broker.runtime import RuntimeRef
from broker.schemas import Page, page_of
from broker.schemas.people import PeopleQuery, PersonView, SignInQuery, SignInView
from broker.services import devices
from broker.services.authority import Authority
from broker.store import Db, Row, Store
from broker.util import clock

_KNOWN = (
    "SELECT principal FROM (SELECT principal FROM people UNION SELECT principal FROM sign_ins "
    f"UNION SELECT principal FROM api_keys WHERE id IN ({keys.VALID_IDS})) AS known "
    "WHERE principal > ? ORDER BY principal"
)


class People:
    """Everyone may see and end their own sign-ins. Those of others need `admin keys`."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def page(self, caller: Caller, query: PeopleQuery) -> Page[PersonView]:
        """Those who have come through the identity provider, or hold a key."""
        await self._authority.require(caller, "admin", "keys")

        def read(db: Db) -> Page[PersonView]:
            names = [row["principal"] for row in db.all(_KNOWN, clock.now_ms(), query.cursor or "")]
            names = [name for name in names if query.search.casefold() in name.casefold()]
            return page_of(names, query.limit, lambda name: self._person(db, name, caller), lambda each: each.principal)

        return await self._store.report(read)

    async def sign_ins(self, caller: Caller, query: SignInQuery) -> Page[SignInView]:
        principal = await self._authority.acting_on(caller, query.principal or None)
        rows = await self._store.report(sign_ins.listing, principal, query.cursor, query.limit + 1)
        return page_of(rows, query.limit, lambda row: _view(row, caller), lambda each: each.id)

    async def end_sign_in(self, caller: Caller, sign_in_id: str) -> SignInView:
        row = await self._store.read(sign_ins.find, sign_in_id) if sign_in_id.isidentifier() else None
        if row is None:
            detail = f"There is no sign-in {sign_in_id[:100]!r}. `broker sign-ins` shows their ids."
            raise BrokerError(404, "sign_in_not_found", detail)
        await self._authority.acting_on(caller, row["principal"])
        end = devices.end if row["principal"] == caller.principal else devices.take_away
        await self._store.write(end, row, by=caller.principal, reason="ended by hand")
        return _view(row, caller)

    def _person(self, db: Db, principal: str, caller: Caller) -> PersonView:
        row, held = people.find(db, principal), keys.listing(db, principal)
        groups = people.current_roles(row, self._runtime_ref.current.config.oidc) if row else ()
        standing = self._authority.describe(Caller(principal, groups))
        signed_in = [_view(sign_in, caller) for sign_in in sign_ins.listing(db, principal)]
        seen = [clock.to_iso(row["issued_ms"]) if row else None, *(key["last_used_at"] for key in held)]
        return PersonView(
            principal=principal,
            teams=standing.teams,
            roles=standing.roles,
            groups=list(people.provider_groups(row) or ()) if row else [],
            keys=sum(key["status"] == "active" for key in held),
            last_seen_at=max(filter(None, [*seen, *(sign_in.renewed_at for sign_in in signed_in)]), default=None),
            sign_ins=signed_in,
        )


def _view(row: Row, caller: Caller) -> SignInView:
    moments = {f"{name}_at": row[f"{name}_ms"] for name in ("created", "renewed", "expires")}
    return SignInView(
        **{name: row[name] for name in ("id", "principal", "client", "key_id")},
        **{name: at_ms and clock.to_iso(at_ms) for name, at_ms in moments.items()},
        is_current=row["id"] == caller.sign_in_id,
    )
