"""Stores each model request as what it added to an earlier one, so that a conversation grows linearly."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct
from orjson import Fragment

from broker.events import ModelReplied, ModelRequested
from broker.executor import Api, Json, Reply
from broker.journal import events
from broker.store import Db
from broker.util.jsontext import encode_compactly

# A CLI agent interleaves its main conversation with those of side calls and subagents.
REMEMBERED_REQUESTS = 4


class Encoded(Struct):
    """Requests are compared as bytes, so that an adapter may go on changing its own objects."""

    call_id: str
    turns_key: str | None
    turns: list[bytes]
    fields: dict[str, bytes]

    @classmethod
    def of(cls, call_id: str, request: Json, turns_key: str, known: Mapping[str, bytes] = {}) -> "Encoded":
        """`known` has fields that are encoded already."""
        key = turns_key if isinstance(request.get(turns_key), list) else None
        fields = {name: known.get(name) or encode_compactly(value) for name, value in request.items() if name != key}
        return cls(call_id, key, [*map(encode_compactly, request[key])] if key else [], fields)

    def shared_turns(self, other: "Encoded") -> int:
        return len(list(takewhile(bool, map(bytes.__eq__, self.turns, other.turns))))


class Conversations:
    """The latest requests of one run, which the next can be written as a change to."""

    def __init__(self) -> None:
        self._recent: deque[Encoded] = deque(maxlen=REMEMBERED_REQUESTS)

    def delta(self, request: Encoded) -> Json:
        bases = [(request.shared_turns(earlier), earlier) for earlier in self._recent]
        kept, base = max(bases, key=itemgetter(0), default=(0, None))
        known = base.fields if base else {}
        return {
            "base": base and base.call_id,
            "set": {name: Fragment(value) for name, value in request.fields.items() if known.get(name) != value},
            "unset": [name for name in known if name not in request.fields],
            "turns_key": request.turns_key,
            "kept": kept,
            "added": [*map(Fragment, request.turns[kept:])],
        }

    def remember(self, request: Encoded) -> None:
        """Call it once the delta is durable. A request replaces those that it continues."""
        for earlier in list(self._recent):
            if request.shared_turns(earlier) == len(earlier.turns):
                self._recent.remove(earlier)
        self._recent.appendleft(request)


def rebuild(requested: Sequence[ModelRequested], call_id: str) -> Json:
    """The whole request of one call, from the task's `model.requested` events."""
    deltas = {event.call_id: event.request for event in requested}
    lineage = [deltas[call_id]]
    while base := lineage[-1]["base"]:
        lineage.append(deltas[base])
    fields: Json = {}
    turns: list[Json] = []
    for delta in reversed(lineage):
        fields = {name: value for name, value in fields.items() if name not in delta["unset"]} | delta["set"]
        turns[delta["kept"] :] = delta["added"]
    key = lineage[0]["turns_key"]
    return fields | {key: turns} if key else fields


class LastCall(NamedTuple):
    """A whole request, and its reply if one came."""

    api: Api
    request: Json
    reply: Reply | None


def last_call(db: Db, task_id: str, after: int, purpose: str) -> LastCall | None:
    """The latest model call after an event."""
    requested = events.of_kinds(db, task_id, after, ModelRequested)
    last = next((event for event in reversed(requested) if event.purpose == purpose), None)
    if last is None:
        return None
    replied = events.of_kinds(db, task_id, last.seq, ModelReplied)
    reply = next((Reply(e.call_id, e.reply, last.output_cap) for e in replied if e.call_id == last.call_id), None)
    return LastCall(last.api, rebuild(requested, last.call_id), reply)
