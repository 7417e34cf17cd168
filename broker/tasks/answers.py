"""Answers that a late message overtook. The reply to "thanks" must not take the place of the work."""

from collections.abc import Sequence
from dataclasses import replace

from broker.events import AnswerKept, AttemptAnswered
from broker.journal import events
from broker.journal.writer import TaskWriter
from broker.schemas.checks import Check
from broker.store import Db
from broker.tasks.state import Ending, Task


def keep(db: Db, writer: TaskWriter, output: str) -> None:
    """For an executor that goes on from an answer. One that is kept already, or has failed its checks, is left."""
    task = writer.task
    past: list[AnswerKept | AttemptAnswered] = events.of_kinds(
        db, task.id, task.state.attempt_seq, AnswerKept, AttemptAnswered
    )
    if output and not (past and past[-1].output == output):
        writer.record(db, AnswerKept(output))


def add_kept(db: Db, task: Task, ending: Ending, checks: Sequence[Check]) -> None:
    """They go before the last answer or, where a check says what the answer has to be, beside it."""
    kept = [event.output for event in events.of_kinds(db, task.id, 0, AnswerKept)][-task.state.kept_answers :]
    if not (kept := [answer for answer in dict.fromkeys(kept) if answer != ending.output]):
        return
    if all(check.is_on_workspace for check in checks):
        ending.output = "\n\n".join(filter(None, [*kept, ending.output]))
    else:
        ending.result = replace(ending.result, detail=ending.result.detail | {"earlier_answers": kept})
