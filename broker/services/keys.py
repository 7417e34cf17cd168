"""Keys, for those who may `admin keys`."""

from broker.identity import Caller, keys
from broker.policy import Actor
from broker.runtime import RuntimeRef
from broker.schemas import Page, page_of
from broker.schemas.identity import KeyDetail, KeyQuery, KeyRequest, KeyView, NewKey, Rotation
from broker.services.authority import Authority
from broker.store import Db, Store


class Keys:
    """Makes, lists, rotates and revokes API keys."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def page(self, caller: Caller, query: KeyQuery) -> Page[KeyView]:
        await self._authority.require(caller, "admin", "keys")
        rows = await self._store.report(keys.listing, query.principal, query.cursor, query.limit + 1, query.search)
        return page_of(rows, query.limit, lambda row: KeyView(**row), lambda key: key.id)

    async def get(self, caller: Caller, key_id: str) -> KeyDetail:
        await self._authority.require(caller, "admin", "keys")
        key, runtime = await self._store.read(keys.describe, key_id), self._runtime_ref.current
        actor, holder = Actor(key["principal"]), self._authority.describe(Caller(key["principal"]))
        payers = runtime.policy.standing(actor).grants | {"*"}
        return KeyDetail(
            **key,
            teams=holder.teams,
            roles=holder.roles,
            rules=[rule.view() for rule in runtime.policy.rules if runtime.policy.roles.has_link(actor, rule.subject)],
            budgets=[name for name, budget in runtime.config.budgets.items() if budget.subject in payers],
        )

    async def create(self, caller: Caller, request: KeyRequest, idempotency_key: str | None = None) -> NewKey:
        await self._authority.require(caller, "admin", "keys")
        lifetime_ms = request.expires_in_s and request.expires_in_s * 1000

        def create(db: Db) -> NewKey:
            made = keys.create(db, request.principal, by=caller.principal, lifetime_ms=lifetime_ms)
            keys.claim_request(db, made["id"], caller.principal, idempotency_key)
            return NewKey(**made)

        return await self._store.write(create)

    async def rotate(
        self, caller: Caller, key_id: str, rotation: Rotation, idempotency_key: str | None = None
    ) -> NewKey:
        await self._authority.require(caller, "admin", "keys")

        def rotate(db: Db) -> NewKey:
            made = keys.rotate(db, key_id, by=caller.principal, grace_ms=rotation.grace_s * 1000)
            keys.claim_request(db, made["id"], caller.principal, idempotency_key)
            return NewKey(**made)

        return await self._store.write(rotate)

    async def revoke(self, caller: Caller, key_id: str) -> KeyView:
        await self._authority.require(caller, "admin", "keys")
        return KeyView(**await self._store.write(keys.revoke, key_id, by=caller.principal))
