"""A row for each session, with its running cost. It is written in the transaction that writes its ledger rows."""

import hashlib
from functools import lru_cache
from typing import NamedTuple

import orjson

from broker.store import Db


class Session(NamedTuple):
    """What an agent that the broker did not start says of itself. Policy sees it as `session`."""

    name: str = ""
    client: str = ""
    repo: str = ""
    hooked: bool = False


class Activity(NamedTuple):
    """Something that a session did."""

    principal: str
    team: str
    name: str
    client: str
    repo: str
    at_ms: int
    cost: int = 0
    model_calls: int = 0


_KNOWN = "{0} = CASE WHEN agent_sessions.{0} = '' THEN excluded.{0} ELSE agent_sessions.{0} END"
_UPSERT = (
    "INSERT INTO agent_sessions (id, principal, team, name, client, repo, started_ms, cost, model_calls, last_ms) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
    "cost = agent_sessions.cost + excluded.cost, model_calls = agent_sessions.model_calls + excluded.model_calls, "
    "last_ms = CASE WHEN excluded.last_ms > agent_sessions.last_ms THEN excluded.last_ms "
    f"ELSE agent_sessions.last_ms END, {_KNOWN.format('client')}, {_KNOWN.format('repo')}"
)


@lru_cache(4096)
def session_id(principal: str, team: str, name: str) -> str:
    return "ses_" + hashlib.sha256(orjson.dumps((principal, team, name))).hexdigest()[:24]


def note(db: Db, activity: Activity) -> None:
    db.at_commit(_write, activity)


def _write(db: Db, activities: list[Activity]) -> None:
    db.many(_UPSERT, [(session_id(*each[:3]), *each, each.at_ms) for each in activities])
