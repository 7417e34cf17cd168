"""Where a thread's change goes, as settled at admission, and which commit each of its tasks started from."""

import re
from typing import NamedTuple

from broker import forges
from broker.errors import BrokerError
from broker.events import Delivered, WorkspaceReady
from broker.executor import Json
from broker.forges.base import Forge
from broker.journal import events, pull_requests, tasks
from broker.policy import Decision
from broker.scope import CallScope
from broker.store import Db

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Destination(NamedTuple):
    """A request in the journal has it as `delivery`."""

    id: str
    """That of the thread's first task."""
    forge: str
    repo: str
    base: str
    """Empty for the default branch."""

    @property
    def branch(self) -> str:
        return f"broker/{self.id.removeprefix('task_')}"


def settle(scope: CallScope, payload: Json) -> Destination:
    """For a request that asks for a pull request. Raises `BrokerError`."""
    if payload.get("files"):
        detail = "deliver: the checks would see `files`, and the pull request would not have them. Commit them first."
        raise BrokerError(422, "invalid_request", detail)
    if "delivery" not in payload:
        source = payload.get("workspace", {})
        if not (found := forges.hosting(scope.runtime.config, source.get("git", ""))):
            detail = "deliver: a pull request needs `workspace.git` to be a repository on one of the config's `forges`."
            raise BrokerError(422, "no_forge", detail)
        ref = source.get("ref", "")
        base = "" if ref == "HEAD" or _COMMIT.fullmatch(ref) else ref.removeprefix("refs/heads/")
        payload["delivery"] = Destination(scope.task_id, found[0].name, found[1], base)._asdict()
    forge_for(scope, destination := Destination(**payload["delivery"]))
    return destination


def forge_for(scope: CallScope, destination: Destination) -> Forge:
    forge = forges.named(scope.runtime.config, destination.forge)
    if not scope.is_among(forge.config.subjects):
        detail = f"{scope.actor.principal} may not use forge {forge.name!r}. An admin can add them to its `for`."
        raise BrokerError(403, "policy_denied", detail)
    return forge


def judge(scope: CallScope, destination: Destination, **known: object) -> Decision:
    args = {"repo": destination.repo, "branch": destination.branch, **known}
    return scope.decide("deliver", f"repo/{destination.repo}", args=args)


def require_possible(scope: CallScope, destination: Destination) -> None:
    """The change is not known yet, so a condition that may read it cannot count."""
    policy, asking = scope.runtime.policy, (scope.actor, "deliver", f"repo/{destination.repo}")
    if (decision := judge(scope, destination)).effect == "deny":
        rule = decision.rule or decision.unmet
        if not (rule and rule.condition and "args" in rule.condition.names and policy.could_allow(*asking)):
            raise decision.refusal()


def require_open(db: Db, pull_id: str) -> None:
    if (pull := pull_requests.find(db, pull_id)) and pull["state"] != "open":
        detail = f"{pull['url']} is {pull['state']}. Submit a new task, or follow up with `deliver: none`."
        raise BrokerError(409, "pull_request_ended", detail)


def start_of(db: Db, task_id: str) -> tuple[str, list[str]]:
    """A commit, and the tasks up to this one whose changes to it have not been delivered."""
    thread: list[str] = []
    while not (delivered := events.latest(db, task_id, 0, Delivered)):
        thread.insert(0, task_id)
        if (ready := events.latest(db, task_id, 0, WorkspaceReady)) and ready.commit:
            return ready.commit, thread
        if not (task_id := tasks.submitted(db, task_id).get("follows", "")):
            return "", thread
    return delivered.checked, thread
