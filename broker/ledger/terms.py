"""The budgets whose balances the store keeps. All spending counts against them, whatever config its node has."""

from collections.abc import Sequence
from functools import lru_cache

import orjson

from broker.config.limits import BudgetConfig
from broker.ledger.budgets import Account, Budgets, Coverage
from broker.ledger.rows import LedgerRow
from broker.store import Db


def stored(db: Db) -> Budgets:
    rows = db.all("SELECT name, terms, limit_usd FROM budget_terms WHERE limit_usd IS NOT NULL ORDER BY name")
    return _parsed(tuple((row["name"], row["terms"], row["limit_usd"]) for row in rows))


@lru_cache(8)
def _parsed(rows: tuple[tuple[str, str, str], ...]) -> Budgets:
    configs = {}
    for name, terms, limit_usd in rows:
        subject, per, each, timezone = Coverage(*orjson.loads(terms))
        settings = {"for": subject, "per": per, "each": each, "timezone": timezone, "limit_usd": limit_usd}
        configs[name] = BudgetConfig.model_validate(settings)
    budgets = Budgets(configs)
    budgets.is_open = True
    return budgets


def accounts_for(db: Db, own: Sequence[Account], row: LedgerRow) -> Sequence[Account]:
    """For a unit that holds or charges: the caller's accounts, put right by the stored budgets."""
    if (budgets := db.cache.get(stored)) is None:
        budgets = db.cache[stored] = stored(db)
    return corrected(own, budgets, row) if budgets.configs else own


def corrected(own: Sequence[Account], budgets: Budgets, row: LedgerRow) -> Sequence[Account]:
    """A budget that the caller lacks, or has with another coverage, applies as it is stored."""
    if own and (source := own[-1].source) and source.coverages == budgets.coverages:
        return own

    def is_current(account: Account) -> bool:
        if not (account.source and account.budget and account.budget in budgets.coverages):
            return True
        return account.source.coverages[account.budget] == budgets.coverages[account.budget]

    kept = [account for account in own if is_current(account)]
    keys = {account.key for account in kept}
    due = budgets.paid_by(row.payers, row.labels, row.at_ms)
    return [*kept, *(account for account in due if account.key not in keys)]
