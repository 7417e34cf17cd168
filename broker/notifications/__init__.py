"""Tells the configured targets what people need to act on."""

from broker.config.operations import Topic
from broker.executor import Json
from broker.journal import approvals, outbox
from broker.journal.approvals import Approval
from broker.policy import Decision
from broker.runtime import RuntimeRef
from broker.scope import CallScope
from broker.store import Db
from broker.util import clock


def notify(db: Db, runtime_ref: RuntimeRef, topic: Topic, data: Json) -> None:
    """A unit of work: the message is sent only if the unit commits."""
    for name, target in runtime_ref.current.config.notifications.items():
        is_for_team = target.teams is None or "team" not in data or data["team"] in target.teams
        if topic in target.topics and is_for_team:
            outbox.add(db, name, topic, data)
    if topic == "approval.requested" and (slack := runtime_ref.current.config.slack) and slack.approvals_channel:
        outbox.add(db, outbox.SLACK_TARGET, topic, data)


def seek_approval(
    db: Db, scope: CallScope, asking: Decision, tool: str | None, args: Json, why: str | None = None
) -> Approval:
    """Uses up the answer to this exact call or, the first time, asks for one. With no tool, it is the submission."""
    task, rule, expires_ms = scope.task, why or str(asking.rule), scope.wait_until_ms()
    assert task and scope.writer
    if known := approvals.use(db, task, tool, args, expires_ms):
        return known
    approval = approvals.request(db, scope.writer, tool, args, asking.facts, rule, expires_ms)
    tell_approvers(db, scope, approval, tool, rule, expires_ms)
    return approval


def tell_approvers(db: Db, scope: CallScope, approval: Approval, tool: str | None, rule: str, expires_ms: int) -> None:
    """A channel has more readers than the approval has approvers, so the arguments stay out of it."""
    asked = {"tool": tool, "rule": rule, "expires_at": clock.to_iso(expires_ms)}
    notify(db, scope.runtime_ref, "approval.requested", {"approval_id": approval.id, **_about(scope), **asked})


def call_to_screen(db: Db, scope: CallScope, expires_ms: int) -> None:
    """A channel has more readers than the task has, so the agent's reason stays out of it."""
    notify(db, scope.runtime_ref, "screen.wanted", _about(scope) | {"expires_at": clock.to_iso(expires_ms)})


def _about(scope: CallScope) -> Json:
    actor, task = scope.actor, scope.task
    return {
        "task_id": task and task.id,
        "principal": actor.principal,
        "team": actor.team or None,
        "kind": task and task.kind,
    }
