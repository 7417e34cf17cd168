"""Budgets, as far as a caller may see, raise and set them."""

from collections.abc import Callable
from decimal import Decimal
from difflib import get_close_matches

from pydantic import TypeAdapter, ValidationError

from broker.config.limits import BudgetConfig
from broker.config.load import read_budgets
from broker.errors import BrokerError, describe, suggest
from broker.identity import Caller
from broker.ledger import balances, top_ups
from broker.ledger.budgets import Account
from broker.notifications import notify
from broker.ops import editing
from broker.ops.reload import Reloader
from broker.runtime import Runtime, RuntimeRef
from broker.schemas import Name
from broker.schemas.budgets import BudgetAnswer, BudgetList, BudgetRequest, BudgetSettings, BudgetView, TopUpRequest
from broker.services.authority import Authority
from broker.services.budget_views import Standings, is_known, settings_version
from broker.store import Db, Store
from broker.util import clock
from broker.util.money import to_nano, to_usd
from broker.util.redaction import refuse_secrets

SMALL_TOP_UP = to_nano(Decimal(100))
REFUSED_EDIT = "An edit to the config or policy was refused, so these are the budgets from before it."


class Budgets:
    """Budgets' standings, top-ups and settings."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority, reloader: Reloader) -> None:
        self._store, self._runtime_ref, self._authority, self._reloader = store, runtime_ref, authority, reloader

    async def list(self, caller: Caller) -> BudgetList:
        """The current window of each budget that covers the caller, or whose spend they may read."""
        await balances.ensure_open(self._store, self._runtime_ref.current.budgets)
        items = await self._store.report(lambda db: Standings(db, self._runtime_ref, caller).all())
        warnings = []
        if error := self._runtime_ref.reload_error:
            is_admin = any(self._authority.decide(caller, "admin", name).allowed for name in ("budgets", "policy"))
            warnings.append(f"{REFUSED_EDIT} {error if is_admin else 'An admin can see why.'}")
        return BudgetList(items=items, warnings=warnings)

    async def top_up(
        self, caller: Caller, name: str, request: TopUpRequest, idempotency_key: str | None = None
    ) -> BudgetView:
        await self._authority.require(caller, "admin", "budgets")
        budget, amount = self._existing(name), to_nano(request.amount_usd)
        if bool(budget.each) != bool(request.principal):
            fix = "has a share for each principal. Name one" if budget.each else "is shared. Leave this out"
            raise BrokerError(422, "invalid_request", f"principal: budget {name!r} {fix}.")
        refuse_secrets({"reason": request.reason})
        account = self._runtime_ref.current.budgets.account(name, request.principal or "", clock.now_ms())
        if not request.confirm:
            _ask_about(await self._store.report(self._stranger, account), _too_large(account, amount))

        def book(db: Db) -> Account:
            top_ups.book(db, account, amount, caller.principal, request.reason, idempotency_key)
            return account

        return await self._change(caller, book)

    async def undo_top_up(self, caller: Caller, top_up_id: str) -> BudgetView:
        await self._authority.require(caller, "admin", "budgets")
        budgets = self._runtime_ref.current.budgets
        return await self._change(caller, lambda db: top_ups.undo(db, budgets, top_up_id, caller.principal))

    async def ask_for_more(self, caller: Caller, name: str, request: BudgetRequest) -> BudgetView:
        """For anyone whom the budget covers."""
        budgets, amount = self._runtime_ref.current.budgets, to_nano(request.amount_usd)
        if name not in budgets.configs or not await self._store.report(
            lambda db: Standings(db, self._runtime_ref, caller).covers_caller(name)
        ):
            raise BrokerError(404, "budget_not_found", f"There is no budget {name[:100]!r} that covers you.")
        refuse_secrets({"reason": request.reason})

        team = next(iter(self._authority.describe(caller).teams), None)

        def ask(db: Db) -> Account:
            account = budgets.account(name, caller.principal, clock.now_ms())
            if top_ups.ask(db, account, amount, caller.principal, request.reason):
                data = {"budget": name, "principal": caller.principal, "amount_usd": to_usd(amount)}
                notify(db, self._runtime_ref, "budget.requested", data | {"team": team, "reason": request.reason})
            return account

        return await self._change(caller, ask)

    async def answer(self, caller: Caller, request_id: str, answer: BudgetAnswer) -> BudgetView:
        await self._authority.require(caller, "admin", "budgets")
        budgets, is_granted = self._runtime_ref.current.budgets, answer.decision == "grant"

        def decide(db: Db) -> Account:
            request, account = top_ups.open_request(db, budgets, request_id)
            if is_granted and not answer.confirm:
                _ask_about(_too_large(account, request["amount"]))
            top_ups.answer(db, request, account, caller.principal, is_granted=is_granted)
            return account

        return await self._change(caller, decide)

    async def save(self, caller: Caller, name: str, settings: BudgetSettings) -> BudgetView:
        await self._authority.require(caller, "admin", "budgets")
        await self._reloader.save(lambda runtime: contents_with(runtime, name, settings), caller.principal)
        await balances.ensure_open(self._store, self._runtime_ref.current.budgets)
        return await self._view(caller, name, "")

    async def file_with(self, caller: Caller, name: str, settings: BudgetSettings) -> bytes:
        """`budgets.yaml` as `save` would write it, for where the broker cannot."""
        await self._authority.require(caller, "admin", "budgets")
        [content] = contents_with(self._runtime_ref.current, name, settings).values()
        return content or b""

    async def remove(self, caller: Caller, name: str) -> BudgetList:
        await self._authority.require(caller, "admin", "budgets")
        self._existing(name)

        def contents(runtime: Runtime) -> editing.Contents:
            if name not in read_budgets(runtime.config.folder):
                detail = f"The budget {name!r} is in the config file, which the broker never writes. Remove it there."
                raise BrokerError(409, "read_only", detail)
            return editing.budgets_contents(runtime.config, name, None)

        await self._reloader.save(contents, caller.principal)
        return await self.list(caller)

    def _existing(self, name: str) -> BudgetConfig:
        known = self._runtime_ref.current.budgets.configs
        if name not in known:
            raise BrokerError(404, "budget_not_found", f"There is no budget {name[:100]!r}. {suggest(name, known)}")
        return known[name]

    def _stranger(self, db: Db, account: Account) -> str | None:
        runtime, who = self._runtime_ref.current, account.member
        if not who or is_known(db, runtime, who):
            return None
        sharing = [
            share.member for share in balances.of_window(db, str(account.budget), account.window_ms) if share.spent
        ]
        if who in sharing:
            return None
        alike = get_close_matches(who, [*sharing, *runtime.policy.roles.members], n=1)
        return f"No key, sign-in or role has the name {who}." + (f" Did you mean {alike[0]}?" if alike else "")

    async def _change(self, caller: Caller, unit: Callable[[Db], Account]) -> BudgetView:
        await balances.ensure_open(self._store, self._runtime_ref.current.budgets)
        account = await self._store.write(unit)
        return await self._view(caller, str(account.budget), account.member)

    async def _view(self, caller: Caller, name: str, member: str) -> BudgetView:
        return await self._store.report(lambda db: Standings(db, self._runtime_ref, caller).one(name, member))


def contents_with(runtime: Runtime, name: str, settings: BudgetSettings) -> editing.Contents:
    """The file to write for a new or changed budget. Raises `BrokerError`."""
    if not settings.subject.isprintable():
        raise BrokerError(422, "invalid_request", "for: it has a hidden character. Type it again.")
    try:
        TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise BrokerError(422, "invalid_request", "name: use letters, digits, and - _ or . between them.") from None
    try:
        budget = BudgetConfig.model_validate(settings.model_dump(by_alias=True, exclude={"base"}))
    except ValidationError as error:
        raise BrokerError(422, "invalid_request", describe(error)) from None
    current = read_budgets(runtime.config.folder).get(name) or runtime.config.budgets.get(name)
    if settings.base not in (None, settings_version(current)):
        changed = f"The budget {name!r} has changed since you read it. Make your edit again on the new one."
        raise BrokerError(
            409, "edit_conflict", changed if settings.base else f"name: there is a budget {name!r} already."
        )
    return editing.budgets_contents(runtime.config, name, budget)


def _too_large(account: Account, amount: int) -> str | None:
    if amount <= max(account.limit, SMALL_TOP_UP):
        return None
    asked, limit = (f"${Decimal(to_usd(nano)):,}" for nano in (amount, account.limit))
    return f"{asked} is more than this budget's whole limit of {limit}."


def _ask_about(*doubts: str | None) -> None:
    """All at once, since one confirmation covers them all."""
    if any(doubts):
        raise BrokerError(409, "confirmation_needed", " ".join([*filter(None, doubts), "If you mean it, confirm it."]))
