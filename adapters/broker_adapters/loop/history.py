"""What came before this run: the attempt's own steps, and the conversation of a task that this one follows."""

from broker.executor import Failed, Json, ModelReplied, Reply, Run, ToolFinished, ToolResult
from broker_adapters.loop.formats.base import Format, Results
from broker_adapters.loop.steps import read_step
from broker_adapters.loop.toolbox import call_id

# The loop answered the call itself, as it does a search for tools.
UNRECORDED = ToolResult("")


async def past_steps(run: Run, wire: Format, current: Reply | None) -> list[Results]:
    """Those before a wait or a restart, oldest first, without the step that is being taken up again."""
    results = {event.call_id: event.result for event in await run.events(ToolFinished)}
    steps: list[Results] = []
    for event in await run.events(ModelReplied):
        # A summary or a check may be in another format, and so be read as a failure.
        step = read_step(wire, Reply(event.call_id, event.reply), has_tools=True)
        if not isinstance(step, Failed) and step.turn.calls and not (current and current.id == event.call_id):
            calls = enumerate(step.turn.calls)
            steps.append([(call, results.get(call_id(event.call_id, n), UNRECORDED)) for n, call in calls])
    return steps


async def earlier_entries(run: Run, wire: Format, opening: Json) -> list[Json]:
    """The whole conversation if it was held in this format, and otherwise its gist."""
    earlier = await run.earlier()
    if earlier is None:
        return []
    if earlier.api != wire.api or earlier.executor != run.task.executor:
        return [wire.user_says(earlier.gist)]
    entries = [entry for entry in earlier.request[wire.key] if entry.get("role") != "system"]
    last = read_step(wire, earlier.reply, has_tools=True) if earlier.reply else None
    # Calls that never got their results cannot be sent again.
    if last and not isinstance(last, Failed) and not last.turn.calls:
        entries += last.turn.entries
    if earlier.model != run.model_info().name:
        return wire.from_other_model(entries)
    is_unchanged = all(earlier.request.get(name) == opening.get(name) for name in ("system", "tools"))
    return entries if is_unchanged else wire.after_edit(entries)
