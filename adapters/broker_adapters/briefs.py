"""The task as one text, for an agent that takes nothing else."""

from collections.abc import Sequence

from broker.executor import Run


def brief(run: Run, messages: Sequence[str], *, with_instructions: bool = False) -> str:
    task = run.task
    # The input already ends with the failures of the task's checks.
    unheard = [message for message in messages if not task.input.endswith(f"\n\n{message}")]
    return "\n\n".join(filter(None, [task.instructions if with_instructions else "", task.input, *unheard]))
