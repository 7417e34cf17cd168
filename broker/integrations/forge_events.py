"""Turns a label, a mention, a review or a failed CI run into a task of the person who asked."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase

import msgspec

from broker import forges
from broker.config.integrations import ForgeTrigger
from broker.errors import BrokerError
from broker.executor import Json
from broker.forges import markdown
from broker.forges.events import Account, CiFailed, ForgeEvent, Issue, Labelled, PullChanged, Reviewed, Said
from broker.identity import Caller, leases, links
from broker.integrations import forge_comments
from broker.integrations.inbox import EVENT, FORGE_TARGET
from broker.journal import pull_requests, tasks
from broker.schemas.tasks import UNTRUSTED, TaskRequest
from broker.services import Services, protocols
from broker.store import Row
from broker.tasks.delivery import outcome
from broker.util.jsontext import dumps

MAX_COMMENTS = 50
# What is quoted or in code asks for nothing.
_QUOTED = re.compile(r"^ {0,3}>[^\n]*", re.MULTILINE)
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
# A browser does not show these, so the person who asks has not read them.
_UNSEEN = re.compile("<!--.*?(?:-->|\\Z)|[\U000e0000-\U000e007f]", re.DOTALL)


async def handle(services: Services, name: str, topic: str, data: Json) -> None:
    """For the outbox: an event of a forge, or a change in a task that came from one."""
    if topic == EVENT:
        await _Event(services, name, data["key"]).act(msgspec.convert(data["event"], ForgeEvent))
    else:
        await forge_comments.show_task(services, name, data["id"])


class _Event:
    """Acts on one event. It may be tried again, and its key then keeps it from starting a second task."""

    def __init__(self, services: Services, name: str, key: str) -> None:
        self._services, self._store, self._key = services, services.store, key
        self._forge = forges.named(services.runtime.config, name)

    async def act(self, event: ForgeEvent) -> None:
        if isinstance(event, PullChanged):
            if known := await self._own_pull(event.repo, event.number):
                state = (await self._forge.pull(event.repo, event.number)).state
                await self._store.write(outcome.record, self._services.runtime_ref, known["id"], state)
            return
        if isinstance(event, CiFailed):
            pull = await self._store.read(pull_requests.at_commit, self._forge.name, event.repo, event.commit)
            if not (pull and pull["state"] == "open"):
                return
            repo, number, acting = event.repo, pull["number"], self._mend(event, pull)
        else:
            repo, number, acting = event.issue.repo, event.issue.number, self._serve(event)
        try:
            await acting
        except BrokerError as refusal:
            if refusal.status >= 500 or refusal.retry_after_s or refusal.code == "task_not_ended":
                raise BrokerError(503, refusal.code, refusal.detail) from None
            if refusal.code != "idempotency_key_reused":
                await self._say(repo, number, forge_comments.refusal(refusal))
                # The log and the console's failed notifications have the whole reason.
                raise

    async def _serve(self, event: Labelled | Said | Reviewed) -> None:
        issue, text = event.issue, "" if isinstance(event, Labelled) else event.text
        if text.startswith(markdown.MARK):
            return
        addressed = self._after_mention(text)
        if addressed is not None and (proof := re.fullmatch(r"link (\w+)", addressed.strip())):
            if await self._store.write(links.confirm, self._forge.name, proof[1], event.by.name, event.by.id):
                await self._say(issue.repo, issue.number, f"@{event.by.name}, your account is linked.")
            return
        if addressed is not None and await self._answer(event, text):
            return
        pull = await self._own_pull(issue.repo, issue.number)
        if pull and (isinstance(event, Reviewed) or addressed is not None):
            if caller := await self._caller(event, is_asking=addressed is not None):
                remarks = await self._forge.remarks_of(event) if isinstance(event, Reviewed) else []
                if said := "\n\n".join(filter(None, [_seen(text), *map(_seen, remarks)])):
                    review = f"{event.by.name} has reviewed your change:\n\n{said}"
                    await self._follow_up(caller, pull, review, f"Answer the review of {event.by.name}")
        elif (trigger := await self._trigger(event, addressed is not None)) and (caller := await self._caller(event)):
            await self._start(caller, trigger, issue, event.by, text)

    async def _answer(self, event: Labelled | Said | Reviewed, text: str) -> bool:
        """Says whether a task has taken this as the answer to its question."""
        caller = await self._services.links.caller(self._forge.name, event.by.id)
        task_id = caller and await forge_comments.asking_task(self._services, self._forge, event.issue, caller)
        if not (caller and task_id and await self._forge.may_write(event.issue.repo, event.by)):
            return False
        await self._services.tasks.tell(caller, task_id, _seen(text), self._key)
        return True

    def _after_mention(self, text: str) -> str | None:
        said = _CODE.sub("", _QUOTED.sub("", _seen(text)))
        found = re.search(rf"(?<![\w/@-]){re.escape(self._forge.config.mention)}(?![\w/-])", said, re.IGNORECASE)
        return said[found.end() :] if found else None

    async def _trigger(self, event: Labelled | Said | Reviewed, is_addressed: bool) -> ForgeTrigger | None:
        labels = [] if isinstance(event, Reviewed) else [label.lower() for label in event.labels]
        here = [
            trigger
            for trigger in self._forge.config.triggers
            if any(fnmatchcase(event.issue.repo, each.lower()) for each in trigger.repos)
        ]
        by_label = [(label, trigger) for trigger in here if (label := (trigger.label or "").lower()) in labels]
        if not by_label:
            return next((trigger for trigger in here if trigger.mention and is_addressed), None)
        # An issue that is opened with the label and the mention is left to the label's event.
        added = await self._forge.added_labels(event) if isinstance(event, Labelled) else {}
        for label, trigger in by_label:
            if label in added:
                self._key = added[label] or self._key
                return trigger
        return None

    async def _caller(self, event: Labelled | Said | Reviewed, *, is_asking: bool = True) -> Caller | None:
        """Someone who may not write gets no answer either, so that a stranger cannot make the broker post."""
        if not await self._forge.may_write(event.issue.repo, event.by):
            return None
        caller = await self._services.links.caller(self._forge.name, event.by.id)
        if caller is None and is_asking:
            page = f"{self._services.runtime.config.public_url or ''}/account"
            text = f"@{event.by.name}, link your account first, on the broker's page {page}. Then ask again."
            await self._say(event.issue.repo, event.issue.number, text)
        return caller

    async def _start(self, caller: Caller, trigger: ForgeTrigger, issue: Issue, by: Account, text: str) -> None:
        template, forge = trigger.task, self._forge
        asked = template.model_dump(mode="json", exclude_unset=True)
        source = asked.get("workspace", {}) | {"git": forge.git_url(issue.repo)}
        playbook = self._services.runtime.playbooks.get(template.kind)
        can_change = template.mode == "agent" and (playbook is None or playbook.mode == "agent")
        if issue.is_pull:
            pull = await forge.pull(issue.repo, issue.number)
            # A fork's branch is not the broker's to build on, so there it only answers.
            can_change = can_change and bool(pull.branch)
            source["ref"] = pull.branch or f"refs/pull/{issue.number}/head"
        asked |= {"workspace": source, "deliver": (template.deliver or "pull_request") if can_change else "none"}
        parts = [template.input, await self._as_it_reads(issue)]
        if text and text != issue.body:
            parts.append(f"{by.name} asks you:\n{_seen(text)}")
        asked |= {"input": "\n\n".join(filter(None, parts)), "data": [*template.data, UNTRUSTED]}
        origin = {"number": issue.number, "title": issue.title, "by": by.name, "closes": not issue.is_pull}
        if asked["deliver"] != "pull_request":
            await self._submit(caller, asked, issue.repo, origin)
            return
        place = forge.name, issue.repo, issue.number
        async with leases.held(self._store, f"issue/{dumps(place)}"):
            if not await self._join_earlier(caller, issue, asked["input"], _seen(text)):
                await self._store.write(pull_requests.note_start, *place, caller.principal, self._task_key)
                await self._submit(caller, asked, issue.repo, origin)

    async def _join_earlier(self, caller: Caller, issue: Issue, as_it_reads: str, said: str) -> bool:
        """An issue has one pull request at a time. Says whether the work on that has taken this request."""
        thread = await self._store.read(pull_requests.tasks_of_issue, self._forge.name, issue.repo, issue.number)
        if not thread:
            return False
        if any(row["idempotency_key"] == self._task_key for row in thread):
            return True
        last = thread[-1]
        is_own = last["principal"] == caller.principal
        if is_own and await protocols.was_told(self._services, caller, last["id"], self._key):
            return True
        if last["ended_ms"] is None:
            if not is_own:
                await self._say(issue.repo, issue.number, "A task is at work on this. Your request comes after it.")
                raise BrokerError(409, "task_not_ended", f"{last['id']} is at work on this issue.")
            try:
                await self._services.tasks.tell(caller, last["id"], said or as_it_reads, self._key)
            except BrokerError as error:
                # It has just ended, so the next try starts a follow-up.
                raise BrokerError(409, "task_not_ended", error.detail) if error.status == 409 else error from None
            await self._say(issue.repo, issue.number, "Your task that is at work on this has been told.")
            return True
        pull = await self._store.read(pull_requests.find, thread[0]["id"])
        if not (pull and pull["state"] == "open"):
            return False
        text = f"You have been asked again to work on the issue, which now reads:\n\n{as_it_reads}"
        has_started = await self._follow_up(caller, pull, text, f"Go on with #{issue.number}")
        news = "This goes on in {}." if has_started else "Nothing was started, since {} has had all its follow-ups."
        await self._say(issue.repo, issue.number, f"{news.format(pull['url'])} Close that to start afresh.")
        return True

    async def _as_it_reads(self, issue: Issue) -> str:
        """With the comments of those who may write, and no stranger's."""
        parts = [f"{'Pull request' if issue.is_pull else 'Issue'} {issue.number}: {issue.title}", _seen(issue.body)]
        trusted: dict[str, bool] = {}
        for comment in (await self._forge.comments(issue.repo, issue.number))[-MAX_COMMENTS:]:
            if comment.text.startswith(markdown.MARK):
                continue
            if comment.by.id not in trusted:
                trusted[comment.by.id] = await self._forge.may_write(issue.repo, comment.by)
            if trusted[comment.by.id]:
                parts.append(f"{comment.by.name} commented:\n{_seen(comment.text)}")
        return "\n\n".join(filter(None, parts))

    async def _mend(self, event: CiFailed, pull: Row) -> None:
        """As the person who first asked."""
        first = await self._store.read(tasks.find, pull["id"])
        assert first
        caller = await self._services.links.as_of_now(first["principal"], first["team"] or None)
        logs = await self._forge.failed_logs(event.repo, event.run_id) if event.run_id else []
        text = "\n\n".join(["CI has failed on your change. Put it right.", event.summary, *logs])
        await self._follow_up(caller, pull, text, "Fix the failed CI run", first["on_behalf_of"])

    async def _follow_up(self, caller: Caller, pull: Row, text: str, title: str, person: str | None = None) -> bool:
        """Says whether this event has a task."""
        if pull["state"] != "open":
            text = f"This is {pull['state']}, so nothing was started. Ask in an issue."
            await self._say(pull["repo"], pull["number"], text)
            return False
        thread = await self._store.read(pull_requests.tasks_of, pull["id"])
        if any(row["idempotency_key"] == self._task_key for row in thread):
            return True
        follow_ups = sum(str(row["idempotency_key"]).startswith("hook/") for row in thread[1:])
        if follow_ups >= self._forge.config.max_follow_ups:
            await self._say(pull["repo"], pull["number"], "This has had all its follow-ups. Over to you.", "limit")
            return False
        asked = {"input": text, "follows": thread[-1]["id"], "data": [UNTRUSTED], "on_behalf_of": person}
        asked |= {"kind": thread[0]["kind"], "deliver": "pull_request", "labels": tasks.from_row(thread[0]).spec.labels}
        with suppress(BrokerError):
            asked["fields"] = (await self._store.read(tasks.submitted, thread[0]["id"])).get("fields", {})
        await self._submit(caller, asked, pull["repo"], {"number": pull["number"], "title": title})
        return True

    async def _submit(self, caller: Caller, asked: Json, repo: str, origin: Json) -> None:
        request = TaskRequest.model_validate({"team": caller.team} | asked)
        origin |= {"target": FORGE_TARGET + self._forge.name, "repo": repo}
        await self._services.admission.submit(caller, request, idempotency_key=self._task_key, origin=origin)

    @property
    def _task_key(self) -> str:
        return f"hook/{self._forge.name}/{self._key}"

    async def _own_pull(self, repo: str, number: int) -> Row | None:
        return await self._store.read(pull_requests.numbered, self._forge.name, repo, number)

    async def _say(self, repo: str, number: int, text: str, about: str = "") -> None:
        await self._forge.put_comment(repo, number, about or self._key, text)


def _seen(text: str) -> str:
    return _UNSEEN.sub("", text).strip()
