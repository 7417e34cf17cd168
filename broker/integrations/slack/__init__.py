"""Slack: a mention starts a task, its thread carries the conversation, and approvals have buttons."""

import msgspec

from broker.executor import Json
from broker.integrations.inbox import EVENT
from broker.integrations.slack import conversation, posts
from broker.integrations.slack.events import Pressed, Written
from broker.services import Services


async def handle(services: Services, _: str, topic: str, data: Json) -> None:
    """For the outbox."""
    if topic == "approval.requested":
        await posts.ask_approvers(services, data)
    elif topic != EVENT:
        await posts.show_task(services, data["id"], topic)
    elif isinstance(event := msgspec.convert(data["event"], Written | Pressed), Written):
        await conversation.answer(services, event)
    else:
        await conversation.decide(services, event)
