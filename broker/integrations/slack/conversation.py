"""Acts on a message or a press as the person behind it. Only they are told why it was refused."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic import ValidationError

from broker.config.integrations import SLACK
from broker.errors import BrokerError, describe
from broker.identity import Caller, leases, links
from broker.integrations.slack import posts
from broker.integrations.slack.events import Pressed, Written
from broker.journal.outbox import SLACK_TARGET
from broker.schemas.approvals import ApprovalAnswer
from broker.schemas.tasks import TaskRequest
from broker.services import Services
from broker.store import Db

# The API's own advice names a field that a button cannot send.
NEW_MESSAGE = "Someone has written to the task since this was asked. Read that, and decide, in the console."


async def answer(services: Services, message: Written) -> None:
    """A reply that does not address the broker only reaches its writer's own task, while that is under way."""
    store = services.store
    async with _telling_refusals(services, message), leases.held(store, f"slack/{message.channel}/{message.thread}"):
        if message.is_addressed and (proof := re.fullmatch(r"(?:@\S+ )?link (\w+)", message.text)):
            is_linked = await store.write(links.confirm, SLACK, proof[1], message.user, message.user)
            fix = f"That code is wrong, old, or for another member ID. Yours is {message.user}."
            await _tell(services, message, "Your account is linked." if is_linked else fix)
            return
        owner = await store.read(links.owner, SLACK, message.user)
        if not (message.is_addressed or owner):
            return
        caller = await _caller(services, message.user)
        earlier_id = await store.read(_latest_task, message, caller.principal)
        is_under_way = earlier_id and not (await services.tasks.get(caller, earlier_id)).ended_at
        if not (is_under_way or message.is_addressed):
            return
        if message.has_files:
            raise BrokerError(
                422, "invalid_request", "Files in Slack are not read. Paste the text, or use the console."
            )
        await _pass_on(services, caller, message, earlier_id)


async def _pass_on(services: Services, caller: Caller, message: Written, earlier_id: str | None) -> None:
    """Slack may send a message twice, and the key makes the second do nothing."""
    asked = {"team": caller.team} | posts.settings(services).task.model_dump(mode="json", exclude_unset=True)
    origin = {"target": SLACK_TARGET, "channel": message.channel, "thread": message.thread, "title": message.text[:200]}
    key = f"slack/{message.key}"
    if earlier_id:
        changes = {name: value for name, value in asked.items() if name not in ("workspace", "files")}
        task_id, _ = await services.conversations.say(caller, earlier_id, message.text, changes, key, origin)
    else:
        text = "\n\n".join(filter(None, [asked.get("input"), message.text]))
        request = TaskRequest.model_validate(asked | {"input": text})
        task_id = await services.admission.submit(caller, request, idempotency_key=key, origin=origin)
    await services.store.write(_note_task, message, caller.principal, task_id)


async def decide(services: Services, press: Pressed) -> None:
    async with _telling_refusals(services, press):
        caller = await _caller(services, press.user)
        decided = await services.approvals.decide(caller, press.approval_id, ApprovalAnswer(decision=press.decision))
        text = f"{decided.status.title()} by {caller.principal}.\n{posts.describe(decided)}"
        await posts.send(services, "chat.update", text, channel=press.channel, ts=press.ts)


async def _caller(services: Services, user: str) -> Caller:
    if caller := await services.links.caller(SLACK, user):
        return caller
    page = f"{services.runtime.config.public_url or ''}/account"
    raise BrokerError(
        403, "not_linked", f"Link your account first, on the broker's page {page}. Your member ID is {user}."
    )


@asynccontextmanager
async def _telling_refusals(services: Services, event: Written | Pressed) -> AsyncIterator[None]:
    try:
        yield
    except ValidationError as error:
        await _tell(services, event, describe(error))
    except BrokerError as error:
        if error.status >= 500 or error.code == "slack_error":
            raise
        await _tell(services, event, NEW_MESSAGE if error.code == "new_message" else error.detail)


async def _tell(services: Services, event: Written | Pressed, text: str) -> None:
    # Slack shows such a message in a thread only if that has replies.
    thread = event.thread if event.thread != event.ts else None
    await posts.send(services, "chat.postEphemeral", text, channel=event.channel, user=event.user, thread_ts=thread)


def _latest_task(db: Db, message: Written, principal: str) -> str | None:
    sql = "SELECT task_id FROM slack_threads WHERE channel = ? AND thread = ? AND principal = ?"
    row = db.one(sql, message.channel, message.thread, principal)
    return row["task_id"] if row else None


def _note_task(db: Db, message: Written, principal: str, task_id: str) -> None:
    """A message that comes again names an older task, which must not take the newest one's place."""
    db.run(
        "INSERT INTO slack_threads (channel, thread, principal, task_id) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (channel, thread, principal) DO UPDATE SET task_id = excluded.task_id "
        "WHERE excluded.task_id > slack_threads.task_id",
        *(message.channel, message.thread, principal, task_id),
    )
