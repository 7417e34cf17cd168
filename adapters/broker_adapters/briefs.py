"""The task as one text, for an agent that takes nothing else."""

from collections.abc import Sequence

from broker.executor import Run


async def brief(run: Run, messages: Sequence[str] = (), *, with_instructions: bool = False) -> str:
    parts = [run.task.instructions] if with_instructions else []
    if earlier := await run.earlier():
        parts.append(earlier.gist)
    return "\n\n".join(filter(None, [*parts, run.task.input, *messages]))
