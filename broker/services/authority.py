"""Who a credential belongs to, and what they may do outside a task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from broker.errors import BrokerError
from broker.executor import Json
from broker.identity import Caller, keys, people, rates, sign_ins, teams
from broker.ledger import audit
from broker.policy import Actor, Decision
from broker.runtime import RuntimeRef
from broker.schemas.identity import CallerView
from broker.scope import CallScope
from broker.store import Store, Where, marks
from broker.util import clock, lanes

if TYPE_CHECKING:
    from broker.identity.oidc import OidcProvider

NO_CREDENTIAL = "Send a valid key as `Authorization: Bearer KEY`. An admin makes one with `broker keys create`."
SIGNED_OUT = "That token has expired, or its sign-in has ended. Run `broker login`, or /login in Claude Code."


class Authority:
    """Authenticates callers, and asks policy about what they do outside a task."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef) -> None:
        self._store = store
        self._runtime_ref = runtime_ref
        self._oidc: OidcProvider | None = None
        self._use_noted_ms: dict[str, int] = {}
        self._sign_in_noted: dict[str, tuple[object, ...]] = {}

    @property
    def oidc(self) -> "OidcProvider | None":
        """The configured identity provider, which keeps its keys for as long as its settings stay the same."""
        if (config := self._runtime_ref.current.config.oidc) is None:
            return None
        if self._oidc is None or self._oidc.config != config:
            from broker.identity.oidc import OidcProvider  # Slow to import.

            self._oidc = OidcProvider(config)
        return self._oidc

    @property
    def single_sign_on(self) -> "OidcProvider":
        if (provider := self.oidc) is None or not provider.config.client_id:
            raise BrokerError(404, "no_single_sign_on", "Single sign-on needs `oidc.client_id` in the config.")
        return provider

    async def authenticate(self, credential: str, *, for_hook: bool = False) -> Caller:
        """Also counts the request against the caller's rate limits."""
        if credential.count(".") == 2 and (oidc := self.oidc):
            claims = await oidc.verify(credential)
            await self.note_sign_in(caller := oidc.caller(claims), claims)
        elif credential.startswith(sign_ins.TOKEN_PREFIX):
            caller = await self._token_holder(credential, for_hook)
        else:
            caller = await self._key_holder(credential)
        self.enter_lane(caller)
        await self.count_request(caller)
        return caller

    def enter_lane(self, caller: Caller) -> None:
        """From here on, the request takes its threads and turns from the share of its caller's team."""
        own_teams = self._runtime_ref.current.policy.standing(Actor(caller.principal, caller.groups)).teams
        lanes.enter(f"requests of teams {own_teams}" if own_teams else f"requests of {caller.principal}")

    async def count_request(self, caller: Caller) -> None:
        if self._runtime_ref.current.config.rate_limits:
            scope = CallScope(self._runtime_ref, Actor(caller.principal, caller.groups))
            if allowances := scope.allowances("requests_per_minute"):
                await self._store.write(rates.take, allowances)

    async def note_sign_in(self, caller: Caller, claims: Json) -> None:
        """Writes once for each token."""
        token = (caller.provider_groups, caller.expires_ms)
        if self._sign_in_noted.get(caller.principal) != token:
            await self._store.write(people.note, caller, int(claims.get("iat", 0)) * 1000 or clock.now_ms())
            self._sign_in_noted[caller.principal] = token

    async def is_current(self, caller: Caller) -> bool:
        """For a stream, which may outlive the credential that opened it, or the roles that came with it."""
        if caller.key_id and not await self._store.read(keys.is_valid, caller.key_id):
            return False
        if caller.sign_in_id and not await self._store.read(sign_ins.find, caller.sign_in_id):
            return False
        oidc, groups = self._runtime_ref.current.config.oidc, caller.provider_groups
        if groups is not None and (oidc is None or oidc.roles_for(groups) != caller.groups):
            return False
        return caller.expires_ms is None or caller.expires_ms > clock.now_ms()

    async def confirm(self, caller: Caller) -> None:
        if not await self.is_current(caller):
            raise BrokerError(401, "unauthenticated", NO_CREDENTIAL)

    def describe(self, caller: Caller) -> CallerView:
        standing = self._runtime_ref.current.policy.standing(Actor(caller.principal, caller.groups))
        roles = sorted(standing.binds - {caller.principal})
        return CallerView(principal=caller.principal, teams=list(standing.teams), roles=roles, key_id=caller.key_id)

    async def _token_holder(self, token: str, for_hook: bool) -> Caller:
        oidc = self._runtime_ref.current.config.oidc
        caller = await self._store.read(sign_ins.holder, token, "access", oidc)
        if caller is None and for_hook:
            caller = await self._store.read(sign_ins.holder, token, "hook", oidc)
        if caller is None:
            raise BrokerError(401, "unauthenticated", SIGNED_OUT)
        return caller

    async def _key_holder(self, key: str) -> Caller:
        row = await self._store.read(keys.holder, key)
        if row is None:
            raise BrokerError(401, "unauthenticated", NO_CREDENTIAL)
        now = clock.now_ms()
        if now - self._use_noted_ms.get(row["id"], 0) >= keys.LAST_USE_STEP_MS:
            self._use_noted_ms[row["id"]] = now
            self._store.write_behind(keys.note_use, row["id"])
        return Caller(row["principal"], key_id=row["id"])

    def scope_of(self, caller: Caller, team: str | None) -> CallScope:
        """For a call that the caller pays for itself, outside any task."""
        return CallScope.of_caller(self._runtime_ref, caller, team)

    def decide(self, caller: Caller, action: str, object: str, **facts: Any) -> Decision:
        return CallScope(self._runtime_ref, Actor(caller.principal, caller.groups)).decide(action, object, **facts)

    async def require(self, caller: Caller, action: str, object: str, **facts: Any) -> None:
        """Records the decision, unless it only allows a read."""
        decision = self.decide(caller, action, object, **facts)
        if action != "read" or not decision.allowed:
            await self._store.write(audit.record_decisions, "", decision)
        if not decision.allowed:
            raise decision.refusal()

    async def acting_on(self, caller: Caller, principal: str | None) -> str:
        """Whose sign-ins or accounts a request is about: the caller's own or, with `admin keys`, anyone's."""
        if principal not in (None, caller.principal):
            await self.require(caller, "admin", "keys")
        return principal or caller.principal

    async def visible(self, caller: Caller, records: str) -> Where:
        """Narrows rows with a `principal` and a `team` to the caller's own, and those of teams that they may read."""
        parts = await self.visible_parts(caller, records)
        # The `||` keeps the planner off an index that would give it every row.
        either = (f"{name} || '' IN ({marks(values)})" if values[1:] else f"{name} = ?" for name, values in parts)
        return Where().add(" OR ".join(either), *(value for _, values in parts for value in values))

    async def visible_parts(self, caller: Caller, records: str) -> list[tuple[str, Sequence[str]]]:
        """The same as columns with their values, of which a row must have one."""
        known = await self._store.read(teams.names)
        readable = [team for team in known if self.decide(caller, "read", f"{records}/{team}").allowed]
        if readable and len(readable) == len(known):
            # They are named all the same, so that a team that appears meanwhile does not slip in.
            return [("team", readable)]
        own = ("principal", "on_behalf_of") if records == "tasks" else ("principal",)
        return [*((name, [caller.principal]) for name in own), *(("team", [team]) for team in readable)]
