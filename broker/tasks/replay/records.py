"""A task's steps, from its journal alone."""

from collections.abc import Sequence

from broker.executor import Event
from broker.journal import conversation, events
from broker.journal.events import EventType
from broker.schemas.replay import Step
from broker.store import Db
from broker.util import clock

BEGINNINGS = (EventType.MODEL_REQUESTED, EventType.TOOL_REQUESTED)
RESULTS = (EventType.MODEL_REPLIED, EventType.MODEL_FAILED, EventType.TOOL_FINISHED)


class Records:
    def __init__(self, journal: Sequence[Event]) -> None:
        self.journal = journal
        self.begun = [event for event in journal if event.type in BEGINNINGS]
        self.requests = [event for event in self.begun if event.type == EventType.MODEL_REQUESTED]
        self.results = {event.data["call_id"]: event for event in journal if event.type in RESULTS}

    @classmethod
    def load(cls, db: Db, task_id: str, after: int = 0, *other_types: str) -> "Records":
        return cls(events.of_types(db, task_id, after, [*BEGINNINGS, *RESULTS, *other_types]))

    def step(self, begun: Event) -> Step:
        data, at = begun.data, clock.to_iso(begun.at_ms)
        ended = self.results[data["call_id"]].data if data["call_id"] in self.results else {}
        if begun.type == EventType.TOOL_REQUESTED:
            judged = {"effect": data["effect"], "rule": data["rule"]}
            return Step(
                seq=begun.seq,
                at=at,
                type="tool",
                name=data["tool"],
                request=data["args"],
                result=ended.get("result"),
                **judged,
            )
        return Step(
            seq=begun.seq,
            at=at,
            type="model",
            name=data["model"],
            request=conversation.rebuild(self.requests, data["call_id"]),
            result=ended.get("reply"),
            error=ended.get("error"),
            purpose=data["purpose"],
            output_cap=data["output_cap"],
            cost_usd=ended.get("cost_usd"),
        )
