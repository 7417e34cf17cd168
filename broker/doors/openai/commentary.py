"""What a task says on its way. It may yet be discarded, so it is streamed as reasoning and never as the answer."""

from collections.abc import AsyncIterator

from broker.doors.visit import Visit
from broker.journal.events import EventType
from broker.narration import describe_event
from broker.services import threads


async def commentary(visit: Visit, task_id: str) -> AsyncIterator[str]:
    """The same on every reading, so that a stream can be joined again."""
    line_break = ""
    async for event in threads.until_settled(visit.services, visit.caller, task_id):
        if event.type == EventType.MODEL_TEXT:
            line_break = "\n"
            yield event.data["text"]
        elif line := describe_event({"type": event.type, "data": event.data}):
            yield f"{line_break}{line}\n"
            line_break = ""
