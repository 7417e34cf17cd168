"""The weekly digest of spend, and the alert when a team's spend jumps."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from datetime import date, timedelta
from typing import NamedTuple

from broker.config import Config
from broker.config.operations import TargetConfig, Topic
from broker.executor import Json
from broker.journal import outbox
from broker.ledger import reports
from broker.ledger.budgets import window
from broker.ledger.rollups import DAY_MS
from broker.runtime import RuntimeRef
from broker.store import Db, Store, Where, marks
from broker.util import clock
from broker.util.money import to_nano, to_usd

log = logging.getLogger(__name__)

INTERVAL_S = 60.0
USUAL_DAYS = 14
MAX_LISTED = 10


class Notice(NamedTuple):
    """A message that a target gets once for each period."""

    target: str
    topic: Topic
    team: str
    period_ms: int
    data: Json


async def keep_reporting(store: Store, runtime_ref: RuntimeRef) -> None:
    while True:
        try:
            if (config := runtime_ref.current.config).notifications:
                for notice in await store.report(_due, config):
                    await store.write(_send, notice)
        except Exception:
            log.exception("spend will be reported later")
        await asyncio.sleep(INTERVAL_S)


def _due(db: Db, config: Config) -> list[Notice]:
    found: list[Notice] = []
    for name, target in config.notifications.items():
        found += _digest(db, name, target) if "spend.digest" in target.topics else ()
        found += _jumps(db, name, target) if "spend.jump" in target.topics else ()
    return found


def _digest(db: Db, name: str, target: TargetConfig) -> Iterator[Notice]:
    """Of the last whole week, from Monday."""
    end_ms, _ = window("week", target.timezone, clock.now_ms())
    start_ms, _ = window("week", target.timezone, end_ms - 1)
    if _last_sent(db, name, "spend.digest").get("", -1) >= start_ms:
        return
    week, week_before = (start_ms, end_ms), window("week", target.timezone, start_ms - 1)
    teams, earlier = _costs(db, target, "team", *week), _costs(db, target, "team", *week_before)
    if not (teams or earlier):
        return
    first = _day(target, start_ms)
    data: Json = {"first_day": str(first), "last_day": str(first + timedelta(6)), "timezone": target.timezone.key}
    data |= {"cost_usd": to_usd(teams.total()), "previous_usd": to_usd(earlier.total())}
    data["teams"] = [
        {"team": team or None, "cost_usd": to_usd(cost), "previous_usd": to_usd(earlier[team])}
        for team, cost in teams.most_common(MAX_LISTED)
    ]
    models = _costs(db, target, "model", *week).most_common(MAX_LISTED)
    data["models"] = [{"model": model, "cost_usd": to_usd(cost)} for model, cost in models if model]
    yield Notice(name, "spend.digest", "", start_ms, data)


def _jumps(db: Db, name: str, target: TargetConfig) -> Iterator[Notice]:
    """Against the mean of the recent days with any spend, so that the Monday after a weekend is no jump."""
    start_ms, end_ms = window("day", target.timezone, clock.now_ms())
    told, least = _last_sent(db, name, "spend.jump"), to_nano(target.jump_min_usd)
    today = _costs(db, target, "team", start_ms, end_ms)
    if not (large := {team: cost for team, cost in today.items() if cost >= least and told.get(team, -1) < start_ms}):
        return
    # From the middle of that day, so that a change of the clocks cannot move it to another.
    since_ms, _ = window("day", target.timezone, start_ms - USUAL_DAYS * DAY_MS + DAY_MS // 2)
    past = reports.spend(db, _selection(target, since_ms, start_ms), ["team", "day"], target.timezone)
    for team, cost in large.items():
        days = [figures[0] for (spender, _), figures in past.items() if spender == team and figures[0] > 0]
        usual = sum(days) // len(days) if days else 0
        if cost >= max(usual * target.jump_factor, usual + least):
            data = {"team": team or None, "day": str(_day(target, start_ms)), "timezone": target.timezone.key}
            yield Notice(
                name, "spend.jump", team, start_ms, data | {"cost_usd": to_usd(cost), "usual_usd": to_usd(usual)}
            )


def _costs(db: Db, target: TargetConfig, by: str, start_ms: int, end_ms: int) -> Counter[str]:
    sums = reports.spend(db, _selection(target, start_ms, end_ms), [by])
    return Counter({value: figures[0] for (value,), figures in sums.items() if figures[0]})


def _selection(target: TargetConfig, start_ms: int, end_ms: int) -> reports.Selection:
    where = Where()
    if target.teams is not None:
        where.add(f"team IN ({marks(target.teams)})" if target.teams else "1 = 0", *target.teams)
    return reports.Selection(where, start_ms=start_ms, end_ms=end_ms)


def _day(target: TargetConfig, at_ms: int) -> date:
    return clock.to_datetime(at_ms).astimezone(target.timezone).date()


def _last_sent(db: Db, target: str, topic: Topic) -> dict[str, int]:
    rows = db.all("SELECT team, period_ms FROM spend_notices WHERE target = ? AND topic = ?", target, topic)
    return {row["team"]: row["period_ms"] for row in rows}


def _send(db: Db, notice: Notice) -> None:
    if db.run(
        "INSERT INTO spend_notices (target, topic, team, period_ms) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (target, topic, team) DO UPDATE SET period_ms = excluded.period_ms "
        "WHERE spend_notices.period_ms < excluded.period_ms",
        *notice[:4],
    ):
        outbox.add(db, notice.target, notice.topic, notice.data)
