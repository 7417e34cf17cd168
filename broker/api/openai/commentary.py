"""What a task says on its way. It may yet be discarded, so it is streamed as reasoning and never as the answer."""

from collections.abc import AsyncIterator

from broker.api.context import RequestContext
from broker.journal.events import EventType
from broker.services import threads
from broker.util.narration import describe_event


async def commentary(context: RequestContext, task_id: str) -> AsyncIterator[str]:
    """The same on every reading, so that a stream can be joined again."""
    line_break = ""
    async for event in threads.until_settled(context.services, context.caller, task_id):
        if event.type == EventType.MODEL_TEXT:
            line_break = "\n"
            yield event.data["text"]
        elif line := describe_event({"type": event.type, "data": event.data}):
            yield f"{line_break}{line}\n"
            line_break = ""
