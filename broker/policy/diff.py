"""Judges recorded decisions again under a draft, to show who would gain or lose what."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

from broker.errors import BrokerError
from broker.ledger.budget_use import History
from broker.ledger.budgets import Budgets
from broker.policy import SEVERITY, Actor, Policy
from broker.policy.context import UNBUDGETED
from broker.policy.roles import MEMO_SIZE
from broker.schemas.policy import Change, PolicyDiff
from broker.store import Db, Row
from broker.util import clock
from broker.util.jsontext import dumps, loads

DEFAULT_PERIOD_MS = 7 * 86_400_000
MAX_CHANGES = 1000
READ_AT_ONCE = 500


def compare(
    db: Db, draft: Policy, in_force: Policy | None, budgets: Budgets, start: datetime | None, end: datetime | None
) -> PolicyDiff:
    """Against the policy in force, so that an earlier edit is not put down to the draft. Else against the record."""
    end_ms = _ms(end) if end else clock.now_ms() + 1
    start_ms = _ms(start) if start else end_ms - DEFAULT_PERIOD_MS
    if start_ms >= end_ms:
        raise BrokerError(422, "invalid_request", "`from` must be before `to`.")
    changes: dict[tuple[object, ...], Change] = {}
    judged = skipped = 0
    history = cache(lambda: History(db, budgets, start_ms))
    for row in _decisions(db, start_ms, end_ms):
        actor, action, object_, facts = _actor(row["detail"]), row["action"], row["object"], {}
        needed = draft.names_read(actor, action, object_) | (in_force or draft).names_read(actor, action, object_)
        # Only the facts say whether a host was private, or a tool the caller's own.
        if needed or action == "connect" or (object_.startswith("tool/") and not row["task_id"]):
            if not (facts := loads(row["facts"] or "{}")):
                skipped += 1
                continue
            facts["now"] = clock.to_datetime(row["at_ms"])
            # It is recorded only where a rule in force reads it.
            if "budget" in needed and "budget" not in facts and action not in UNBUDGETED:
                accounts = budgets.paid_by(draft.payers(actor), dumps(facts["task"]["labels"]), row["at_ms"])
                facts["budget"] = {"used": history().used(accounts, row["seq"])}
        decision = draft.decide(actor, action, object_, facts)
        was = in_force.decide(actor, action, object_, facts).effect if in_force else row["effect"]
        judged += 1
        if decision.effect != was:
            key = (actor.principal, actor.team, action, object_, was, decision.effect, decision.rule)
            if key not in changes:
                changes[key] = Change(
                    change="loses" if SEVERITY.index(decision.effect) > SEVERITY.index(was) else "gains",
                    principal=actor.principal,
                    team=actor.team or None,
                    action=action,
                    object=object_,
                    was=was,
                    becomes=decision.effect,
                    rule=str(decision.rule) if decision.rule else None,
                    reason=decision.reason if decision.effect == "deny" else None,
                    count=0,
                    last_task_id=None,
                )
            changes[key].count += 1
            changes[key].last_task_id = row["task_id"] or None
    ranked = sorted(changes.values(), key=lambda change: (change.change == "gains", -change.count))
    counts = {"judged": judged, "changed": sum(change.count for change in ranked), "skipped": skipped}
    return PolicyDiff(version=draft.version, changes=ranked[:MAX_CHANGES], warnings=[], **counts)


def _decisions(db: Db, start_ms: int, end_ms: int) -> Iterator[Row]:
    sql = (
        "SELECT seq, at_ms, task_id, action, object, effect, detail, facts FROM audit "
        "WHERE seq > ? AND type = 'decision' AND at_ms >= ? AND at_ms < ? ORDER BY seq LIMIT ?"
    )
    after = 0
    while rows := db.all(sql, after, start_ms, end_ms, READ_AT_ONCE):
        yield from rows
        after = rows[-1]["seq"]


@lru_cache(MEMO_SIZE)
def _actor(detail: str) -> Actor:
    recorded: Any = {name: value for name, value in loads(detail).items() if name in Actor._fields}
    return Actor(**recorded | {name: tuple(recorded[name]) for name in ("groups", "person_groups")})


def _ms(moment: datetime) -> int:
    return clock.to_ms(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
