"""The steps that this attempt made before it waited or the broker restarted."""

from contextlib import suppress

from broker.executor import Reply, Run, ToolResult
from broker_adapters.loop.formats import Format, Results
from broker_adapters.loop.toolbox import call_id

# The loop answered the call itself, as it does a search for tools.
UNRECORDED = ToolResult("")


async def past_steps(run: Run, wire: Format, current: Reply | None) -> list[Results]:
    """Oldest first, without the step that is being taken up again."""
    events = await run.events("model.replied", "tool.finished")
    results = {e.data["call_id"]: ToolResult.from_json(e.data["result"]) for e in events if e.type == "tool.finished"}
    steps: list[Results] = []
    for event in events:
        reply_id = event.data["call_id"]
        if event.type == "model.replied" and not (current and current.id == reply_id):
            # A summary or a check may be in another format.
            with suppress(LookupError, TypeError, AttributeError):
                if calls := wire.read(event.data["reply"]).calls:
                    steps.append([(c, results.get(call_id(reply_id, n), UNRECORDED)) for n, c in enumerate(calls)])
    return steps
