"""What a task says on its way. It may yet be discarded, so it is streamed as reasoning and never as the answer."""

from collections.abc import AsyncIterator

from broker.api.context import RequestContext
from broker.events import ModelText
from broker.narration import describe_event
from broker.services import protocols


async def commentary(context: RequestContext, task_id: str) -> AsyncIterator[str]:
    """The same on every reading, so that a stream can be joined again."""
    line_break = ""
    async for event in protocols.until_settled(context.services, context.caller, task_id):
        if isinstance(happened := event.parsed(), ModelText):
            line_break = "\n"
            yield happened.text
        elif line := describe_event(happened):
            yield f"{line_break}{line}\n"
            line_break = ""
