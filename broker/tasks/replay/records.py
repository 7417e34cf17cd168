"""A task's steps, from its journal alone."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import get_args

from broker.events import Event, ModelFailed, ModelReplied, ModelRequested, ToolFinished, ToolRequested
from broker.journal import conversation, events
from broker.schemas.replay import Step
from broker.store import Db
from broker.util import clock

Beginning = ModelRequested | ToolRequested
Outcome = ModelReplied | ModelFailed | ToolFinished


class Records:
    """Some of a task's events, with each call paired with its result."""

    def __init__(self, journal: Sequence[Event]) -> None:
        self.journal = journal
        self.begun = [event for event in journal if isinstance(event, Beginning)]
        self.requests = [event for event in self.begun if isinstance(event, ModelRequested)]
        self.results = {event.call_id: event for event in journal if isinstance(event, Outcome)}

    @classmethod
    def load(cls, db: Db, task_id: str, after: int = 0, *other_kinds: type[Event]) -> "Records":
        return cls(events.of_kinds(db, task_id, after, *get_args(Beginning | Outcome), *other_kinds))

    def step(self, begun: Beginning) -> Step:
        at, ended = clock.to_iso(begun.at_ms), self.results.get(begun.call_id)
        if isinstance(begun, ToolRequested):
            return Step(
                seq=begun.seq,
                at=at,
                type="tool",
                name=begun.tool,
                request=begun.args,
                result=asdict(ended.result) if isinstance(ended, ToolFinished) else None,
                effect=begun.effect,
                rule=begun.rule,
            )
        settled = None if isinstance(ended, ToolFinished) else ended
        return Step(
            seq=begun.seq,
            at=at,
            type="model",
            name=begun.model,
            request=conversation.rebuild(self.requests, begun.call_id),
            result=settled.reply if settled else None,
            error=ended.error if isinstance(ended, ModelFailed) else None,
            purpose=begun.purpose,
            output_cap=begun.output_cap,
            cost_usd=settled.cost_usd if settled else None,
            basis=settled.basis if settled else None,
        )
