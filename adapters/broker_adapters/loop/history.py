"""The steps that this attempt made before it waited or the broker restarted."""

from contextlib import suppress

from broker.executor import ModelReplied, Reply, Run, ToolFinished, ToolResult
from broker_adapters.loop.formats import Format, Results
from broker_adapters.loop.toolbox import call_id

# The loop answered the call itself, as it does a search for tools.
UNRECORDED = ToolResult("")


async def past_steps(run: Run, wire: Format, current: Reply | None) -> list[Results]:
    """Oldest first, without the step that is being taken up again."""
    results = {event.call_id: event.result for event in await run.events(ToolFinished)}
    steps: list[Results] = []
    for event in await run.events(ModelReplied):
        reply_id = event.call_id
        if not (current and current.id == reply_id):
            # A summary or a check may be in another format.
            with suppress(LookupError, TypeError, AttributeError):
                if calls := wire.read(event.reply).calls:
                    steps.append([(c, results.get(call_id(reply_id, n), UNRECORDED)) for n, c in enumerate(calls)])
    return steps
