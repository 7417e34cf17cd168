"""A task's last phase: its checked change becomes a commit and a pull request.

Each step first looks for what an earlier try has done, so that a crash neither loses nor repeats one.
"""

import asyncio
import logging
import re
from collections.abc import Sequence

from broker.events import Delivered, WorkChecked
from broker.executor import Done, Failed, Json, Parked, Result
from broker.forges.base import Forge, ForgeError, Pull
from broker.journal import pull_requests
from broker.ledger import audit
from broker.notifications import seek_approval
from broker.policy import Decision
from broker.routing import outcomes
from broker.schemas.checks import Check
from broker.scope import CallScope
from broker.store import Db
from broker.tasks.delivery import description, destination, outcome
from broker.tasks.delivery.branch import Branches, Commit
from broker.tasks.delivery.destination import Destination
from broker.tasks.state import DeliveryCleared
from broker.util import clock
from broker.util.ids import new_id
from broker.workspaces import patch
from broker.workspaces.baseline import Change
from broker.workspaces.storage import Storage
from broker.workspaces.tree import PathError, printable, remove_tree
from broker.workspaces.workspace import Workspace

log = logging.getLogger(__name__)

MAX_RETRY_MS = 600_000
MAX_FILES_SHOWN = 200
CI_RULE = "A push runs the repository's CI, so a change to its CI files needs an approval."
_CI_FILE = re.compile(
    r"\.(github|gitea|forgejo)/(workflows|actions)(/|$)|\.(github|gitea|forgejo)$"
    r"|\.(circleci|buildkite|woodpecker|gitlab|tekton|semaphore|teamcity)(/|$)|(.*/)?(action\.ya?ml|Jenkinsfile[^/]*)$"
    r"|(\.(gitlab-ci|drone|travis|woodpecker|cirrus)|\.?appveyor|azure-pipelines|bitbucket-pipelines|cloudbuild)\.ya?ml$",
    re.IGNORECASE,
)


class Delivery:
    """One run of that phase."""

    def __init__(
        self,
        scope: CallScope,
        storage: Storage,
        workspace: Workspace,
        request: Json,
        work: WorkChecked,
        checks: Sequence[Check],
    ) -> None:
        assert scope.writer
        self._scope, self._storage, self._workspace, self._request = scope, storage, workspace, request
        self._writer, self._store, self._task = scope.writer, scope.writer.store, scope.writer.task
        self._work, self._checks, self._to = work, checks, Destination(**request["delivery"])

    async def run(self) -> Result:
        done = Done(self._work.output, self._work.detail)
        folder = self._workspace.scratch / new_id("delivery")
        try:
            parent, task_ids = await self._store.report(destination.start_of, self._task.id)
            if self._task.id not in task_ids:
                return done
            earlier = [await self._storage.open(self._store, task_id) for task_id in task_ids[:-1]]
            thread = [*(each for each in earlier if each.baseline.exists()), self._workspace]
            needs_ignored = any(check.get("needs_ignored") for check in self._work.checks)
            changes, holder = await asyncio.to_thread(patch.content, thread, checks_need_ignored=needs_ignored)
            if not changes:
                return done
            if objection := await self._clear(changes):
                return objection
            forge = destination.forge_for(self._scope, self._to)
            await self._require_open(forge)
            branches = Branches(folder, forge.git_url(self._to.repo), await forge.token(self._to.repo))
            message = description.commit_message(self._task, self._request)
            made = Commit(parent, message, *description.author(self._task), self._work.at_ms // 1000)
            await branches.start(parent)
            head = checked = await branches.commit(made, changes, holder)
            if checked == parent:
                return done
            base = self._to.base if self._to.base and await branches.head(self._to.base) else ""
            if (found := await branches.head(self._to.branch)) not in (None, parent, checked):
                head = await branches.onto(str(found), checked, made)
            if head != found:
                await branches.push(head, self._to.branch)
            pull = await self._pull(forge, base or await forge.default_branch(self._to.repo), checked)
            # Without a word, a later commit would pass for checked, as the pull request's first was.
            if head != checked or (not self._work.checks and self._task.id != await self._opener()):
                await self._say_unchecked(forge, pull, head)
            await self._store.write(self._record, pull, Delivered(pull.url, self._to.branch, head, checked))
        except ForgeError as error:
            return self._after(error)
        except PathError as error:
            return Failed(f"The change was not delivered. {error}")
        finally:
            await asyncio.to_thread(remove_tree, folder)
        return done

    def _after(self, error: ForgeError) -> Failed | Parked:
        """The longer that a forge has been out, the longer until the next try."""
        now, config = clock.now_ms(), self._scope.runtime.config
        waited_ms = now - self._work.at_ms
        if error.status != 503 or waited_ms > config.max_wait_s * 1000:
            return Failed(f"The change was not delivered. {error.detail}", detail=self._work.detail)
        until_ms = now + min(max(waited_ms // 2, 1000), MAX_RETRY_MS)
        return Parked("forge", {"reason": error.detail, "until": clock.to_iso(until_ms)})

    async def _clear(self, changes: Sequence[Change]) -> Failed | Parked | None:
        self._scope.check_pause()
        await self._scope.read_budget(self._store)
        files = [printable(change.path) for change in changes]
        decision = destination.judge(self._scope, self._to, files=files, checked=bool(self._work.checks))
        return await self._store.write(self._judge, decision, files)

    def _judge(self, db: Db, decision: Decision, files: list[str]) -> Failed | Parked | None:
        if decision.effect == "deny":
            audit.record_decisions(db, self._task.id, decision)
            return Failed(decision.reason, "denied")
        if self._task.state.may_deliver:
            return None
        ci_files = [path for path in files if _CI_FILE.match(path)]
        if ci_files or decision.effect == "ask":
            shown = {**decision.facts["args"], "files": list(dict.fromkeys(ci_files + files))[:MAX_FILES_SHOWN]}
            why = CI_RULE if decision.allowed else None
            approval = seek_approval(db, self._scope, decision, "deliver", shown, why=why)
            if approval.status == "pending":
                return Parked("approval", {"approval_id": approval.id})
            if approval.status == "denied":
                return Failed(approval.refusal, "denied")
        audit.record_decisions(db, self._task.id, decision, approval="approved")
        self._writer.record(db, DeliveryCleared(), is_intent=True)
        return None

    async def _require_open(self, forge: Forge) -> None:
        """A commit on the branch of a pull request that has ended would reach nobody."""
        if known := await self._store.read(pull_requests.find, self._to.id):
            pull = await forge.pull(self._to.repo, known["number"])
            await self._store.write(outcome.record, self._scope.runtime_ref, self._to.id, pull.state)
            if pull.state != "open":
                raise ForgeError(f"{pull.url} is {pull.state}. Submit a new task.")

    async def _say_unchecked(self, forge: Forge, pull: Pull, commit: str) -> None:
        """The commit is pushed by now, so a forge that refuses the comment does not fail the task."""
        try:
            await forge.put_comment(self._to.repo, pull.number, commit, description.not_checked(commit, self._work))
        except ForgeError as error:
            if error.status == 503:
                raise
            log.warning("a comment was refused", extra={"url": pull.url, "error": error.detail})

    async def _opener(self) -> str:
        known = await self._store.read(pull_requests.find, self._to.id)
        return str(known["task_id"]) if known else self._task.id

    async def _pull(self, forge: Forge, base: str, checked: str) -> Pull:
        to, task = self._to, self._task
        if known := await self._store.read(pull_requests.find, to.id):
            return await forge.pull(to.repo, known["number"])
        if found := await forge.find_pull(to.repo, to.branch, base):
            return found
        cost = sum(row["spent"] or 0 for row in await self._store.read(pull_requests.tasks_of, to.id))
        checks = description.checks_on(checked, self._checks, self._work)
        text = description.text(task, self._request, self._work, checks, cost, self._scope.runtime.config.public_url)
        title = description.title(task, self._request)
        return await forge.open_pull(to.repo, to.branch, base, title, text, is_draft=not self._work.checks)

    def _record(self, db: Db, pull: Pull, delivered: Delivered) -> None:
        self._writer.record(db, delivered)
        if pull_requests.find(db, self._to.id):
            pull_requests.set_head(db, self._to.id, delivered.commit)
            return
        to = self._to
        pull_requests.add(db, to.id, self._task.id, to.forge, to.repo, pull.number, pull.url, delivered.commit)
        outcomes.add(db, self._task, clock.now_ms(), {"opened": 1})
