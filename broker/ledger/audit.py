"""The record of policy decisions and admin actions."""

from functools import lru_cache
from typing import Any

from broker.ledger import chain
from broker.policy import Actor, Decision
from broker.store import Db
from broker.telemetry import metrics
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.redaction import redact_json

_COLUMNS = ("at_ms", "type", "principal", "team", "task_id", "action", "object", "effect", "rule", "policy", "detail")
AUDIT = chain.Table("audit", (*_COLUMNS, "session"), erasable=("facts",), first_added=len(_COLUMNS))


def record_decisions(db: Db, task_id: str, *decisions: Decision, session: str = "", approval: str = "") -> None:
    """`approval` is the answer that an `ask` among them has had."""
    now = clock.now_ms()
    for decision in decisions:
        actor = decision.actor
        rule = str(decision.rule or "")
        judged = (decision.action, decision.object, decision.effect, rule, decision.policy)
        detail = _as_json(actor, decision.reason if decision.effect == "deny" else "")
        if approval and decision.effect == "ask":
            detail = dumps(actor._asdict() | {"approval": approval})
        values = (now, "decision", actor.principal, actor.team, task_id, *judged, detail, session)
        chain.append(db, AUDIT, values, (redact_json(dumps(decision.facts)),))
        metrics.decisions.add(1, decision.action, decision.effect)


@lru_cache(1024)
def _as_json(actor: Actor, reason: str) -> str:
    return dumps(actor._asdict() | {"reason": reason} if reason else actor._asdict())


def record_admin(
    db: Db, principal: str, action: str, object: str, detail: dict[str, Any], *, task_id: str = "", reason: str = ""
) -> None:
    """A `reason` that was given about a task is erased with the task."""
    masked = redact_json(dumps(detail))
    values = (clock.now_ms(), "admin", principal, "", task_id, action, object, "", "", "", masked, "")
    chain.append(db, AUDIT, values, (redact_json(dumps({"reason": reason})) if reason else "{}",))


def record_lack_of_money(db: Db, principal: str, team: str, task_id: str, object: str, detail: dict[str, Any]) -> None:
    values = (clock.now_ms(), "budget", principal, team, task_id, "spend", object, "deny", "", "", dumps(detail), "")
    chain.append(db, AUDIT, values, ("{}",))
