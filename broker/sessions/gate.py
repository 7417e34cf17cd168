"""The gate for tools that a caller runs itself. They are its own, so only `deny` and `ask` rules count."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from broker.errors import BrokerError
from broker.journal import approvals
from broker.journal.approvals import Approval
from broker.ledger import audit, sessions
from broker.notifications import session_approvals
from broker.policy import OWN_TOOL, SEVERITY, Decision
from broker.policy.effects import READING_TOOLS
from broker.scope import CallScope
from broker.sessions.known_tools import spellings
from broker.store import Db, Store
from broker.util import clock
from broker.util.apply_patch import Call

# A notice of an answer can be lost.
RECHECK_S = 5
MAX_CALLS = 1000

HangUp = Callable[[], Coroutine[Any, Any, None]]
"""Returns when the client has gone."""
Asker = Literal["meter", "meter_before_hook", "hook"]
"""Where both see a call, the meter holds it back or seeks its approval, and the hook records one that is allowed."""


class Unjudgeable(BrokerError):
    """A rule could match a call, but cannot be checked against it."""

    def __init__(self, cause: str) -> None:
        super().__init__(403, "tool_call_refused", f"A tool call did not run: {cause}, so policy cannot judge it.")


class Judged(NamedTuple):
    """A call as the agent made it, and the strictest decision on any of its spellings."""

    call: Call
    shown: Call
    """Its first spelling, which an approver sees."""
    decision: Decision


@dataclass(slots=True)
class Verdict:
    """What becomes of some calls, which run all together or not at all."""

    status: Literal["allowed", "denied", "pending"]
    reason: str = ""
    is_final: bool = False
    """It is pending, but not for this request to wait for."""


ALLOWED = Verdict("allowed")


def judge(scope: CallScope, calls: list[Call], folder: Callable[[], str]) -> list[Judged]:
    """Leaves out the calls that no rule could match. It records nothing. Call `scope.read_budget` first."""
    if len(calls) > MAX_CALLS:
        raise Unjudgeable(f"it has over {MAX_CALLS} files and commands")
    judged, policy = [], scope.runtime.policy
    for call in calls:
        spelt = list(spellings(call, folder))
        decisions = [
            scope.decide(
                "call",
                f"tool/{tool}",
                tool={"name": tool, "effect": "reads" if tool in READING_TOOLS else "changes"},
                args=args,
                **{OWN_TOOL: True},
            )
            for tool, args in spelt
            if policy.restrictions(scope.actor, f"tool/{tool}")
        ]
        if decisions:
            judged.append(Judged(call, spelt[0], max(decisions, key=lambda decision: SEVERITY.index(decision.effect))))
    return judged


def needs_approval(judged: list[Judged]) -> bool:
    effects = {each.decision.effect for each in judged}
    return "ask" in effects and "deny" not in effects


def clear(db: Db, scope: CallScope, judged: list[Judged], asker: Asker) -> Verdict:
    """Records the decisions, and uses up the approvals or asks for them. While it is pending, call it again."""
    # A hook may be all that the broker hears of a session. In the meter, the ledger's row notes it.
    if asker == "hook" and (session := scope.session) and session.name:
        about = scope.actor.principal, scope.actor.team, session.name, session.client, session.repo
        sessions.note(db, sessions.Activity(*about, clock.now_ms()))
    if denials := [each.decision for each in judged if each.decision.effect == "deny"]:
        _record(db, scope, denials)
        return Verdict("denied", _why_denied(denials[0]))
    asks = [each for each in judged if each.decision.effect == "ask"]
    if asks and (verdict := _approve(db, scope, asks, asker)).status != "allowed":
        return verdict
    if asker != "meter_before_hook":
        _record(db, scope, [each.decision for each in judged if each.decision.allowed])
    return ALLOWED


async def until_decided(
    store: Store, scope: CallScope, attempt: Callable[[Db], Verdict], wait_s: float, hang_up: HangUp
) -> Verdict:
    """Repeats a unit that judges anew and calls `clear`. It stops if the client leaves, to waste no approval."""
    deadline, has_left = time.monotonic() + wait_s, asyncio.create_task(hang_up())
    try:
        with store.watch(approvals.ANSWERED, scope.actor.principal) as answered:
            has_left.add_done_callback(lambda _: answered.set())
            while True:
                scope.check_pause()
                await scope.read_budget(store)
                verdict = await store.write(attempt)
                left_s = deadline - time.monotonic()
                if verdict.status != "pending" or verdict.is_final or left_s <= 0:
                    return verdict
                await answered.next(min(left_s, RECHECK_S))
                if has_left.done():
                    return verdict
    finally:
        has_left.cancel()


def _approve(db: Db, scope: CallScope, asks: list[Judged], asker: Asker) -> Verdict:
    # The same call twice in one reply needs two approvals.
    found: dict[str, tuple[Approval, Decision]] = {}
    for call, shown, decision in asks:
        if not (approval := session_approvals.find(db, scope, call, found, for_hook=asker == "hook")):
            approval = session_approvals.request(db, scope, decision, call, shown)
            _record(db, scope, [replace(decision, facts={**decision.facts, "approval_id": approval.id})])
        found[approval.id] = approval, decision
    by_status = {approval.status: (approval, decision) for approval, decision in reversed(found.values())}
    if "denied" in by_status:
        approvals.use_up(db, list(found))
        return Verdict("denied", session_approvals.why_not_run(scope, *by_status["denied"]))
    if "pending" in by_status:
        return Verdict("pending", session_approvals.why_not_run(scope, *by_status["pending"]))
    approvals.use_up(db, list(found), for_hook=asker == "meter_before_hook")
    return ALLOWED


def _record(db: Db, scope: CallScope, decisions: list[Decision]) -> None:
    audit.record_decisions(db, "", *decisions, session=scope.session_name)


def _why_denied(decision: Decision) -> str:
    if decision.facts["args"].keys() == {"script"} and decision.rule and decision.rule.condition:
        fix = "Write each call as tools.NAME({...}) with plain values, or start the agent with `broker launch`."
        return f"{decision.reason} The script works out this call's arguments, so the rule cannot be checked. {fix}"
    return f"{decision.reason} The call did not run. Do not retry it."
