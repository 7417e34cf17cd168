"""Keys, for those who may `admin keys`."""

from broker.identity import Caller, keys
from broker.schemas import Page
from broker.schemas.identity import KeyQuery, KeyRequest, KeyView, NewKey, Rotation
from broker.services.authority import Authority
from broker.store import Store


class Keys:
    """Makes, lists, rotates and revokes API keys."""

    def __init__(self, store: Store, authority: Authority) -> None:
        self._store, self._authority = store, authority

    async def page(self, caller: Caller, query: KeyQuery) -> Page[KeyView]:
        await self._authority.require(caller, "admin", "keys")
        rows = await self._store.report(keys.listing, query.principal, query.cursor, query.limit + 1)
        items = [KeyView(**row) for row in rows[: query.limit]]
        return Page(items=items, next=items[-1].id if len(rows) > query.limit else None)

    async def create(self, caller: Caller, request: KeyRequest) -> NewKey:
        await self._authority.require(caller, "admin", "keys")
        lifetime_ms = request.expires_in_s and request.expires_in_s * 1000
        made = await self._store.write(keys.create, request.principal, by=caller.principal, lifetime_ms=lifetime_ms)
        return NewKey(**made)

    async def rotate(self, caller: Caller, key_id: str, rotation: Rotation) -> NewKey:
        await self._authority.require(caller, "admin", "keys")
        made = await self._store.write(keys.rotate, key_id, by=caller.principal, grace_ms=rotation.grace_s * 1000)
        return NewKey(**made)

    async def revoke(self, caller: Caller, key_id: str) -> KeyView:
        await self._authority.require(caller, "admin", "keys")
        return KeyView(**await self._store.write(keys.revoke, key_id, by=caller.principal))
