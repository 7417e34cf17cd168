"""Asking a person about a session's call. A session has no task to park, so its approval is found by the call."""

from collections.abc import Collection

from broker.journal import approvals
from broker.journal.approvals import Approval
from broker.ledger.rollups import DAY_MS
from broker.notifications import tell_approvers
from broker.policy import Decision
from broker.scope import CallScope
from broker.store import Db
from broker.util import clock
from broker.util.apply_patch import Call


def find(
    db: Db, scope: CallScope, call: Call, taken: Collection[str] = (), *, for_hook: bool = False
) -> Approval | None:
    """The oldest approval of this exact call that is still open, and not among those `taken`."""
    known = approvals.open_in_session(db, scope.session_name, _hash(scope, call), with_passed=for_hook)
    return next((approval for approval in known if approval.id not in taken), None)


def request(db: Db, scope: CallScope, asking: Decision, call: Call, shown: Call) -> Approval:
    expires_ms = expiry_ms(scope)
    approval = approvals.request_in_session(db, asking, shown, scope.session_name, _hash(scope, call), expires_ms)
    tell_approvers(db, scope, approval, shown[0], str(asking.rule), expires_ms)
    return approval


def expiry_ms(scope: CallScope) -> int:
    """Nobody is left waiting at a laptop for the week that a task may wait."""
    return min(scope.wait_until_ms(), clock.now_ms() + DAY_MS)


def why_not_run(scope: CallScope, approval: Approval, asking: Decision) -> str:
    """For the agent and its user, about an approval that is pending or denied."""
    if approval.status == "denied":
        return f"{approval.refusal.rstrip('.')}. The call did not run. Do not retry it."
    url = scope.runtime.config.public_url
    where = f"{url}/approvals/{approval.id}" if url else f"`broker approvals show {approval.id}`"
    return (
        f"The call of {asking.object} has not run: it waits for a person's approval ({asking.rule}). See {where}. "
        "Once it is approved, the same call, unchanged, will run once."
    )


def _hash(scope: CallScope, call: Call) -> str:
    return approvals.session_call_hash(scope.actor.principal, scope.actor.team, *call)
