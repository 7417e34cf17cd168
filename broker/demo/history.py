"""Made-up history for the demo's own database: a month to look at, and the month before to compare it with."""

import random
from typing import NamedTuple

from broker.demo.company import COST_CENTRES
from broker.events import TaskEnded, TaskSubmitted
from broker.journal.tasks import state_as_stored
from broker.ledger import holds, rows
from broker.ledger.budgets import task_account
from broker.ledger.rollups import DAY_MS, HOUR_MS
from broker.ledger.rows import Basis, LedgerRow
from broker.routing import outcomes
from broker.store import Db, marks
from broker.tasks.state import Task, TaskSpec, TaskState
from broker.util import clock
from broker.util.jsontext import dumps
from broker.util.money import NANO

DAYS = 61
STEPS = 2
NANO_PER_TOKEN = {"fast": 1000, "deep": 5000}


class Way(NamedTuple):
    executor: str
    model: str
    usd: float
    success_rate: float


class Work(NamedTuple):
    principal: str
    team: str
    kind: str
    title: str
    a_day: float
    ways: tuple[Way, ...]


_CODE = (Way("claude", "deep", 3.1, 0.9), Way("loop", "deep", 2.2, 0.72), Way("loop", "fast", 0.7, 0.45))
WORK = (
    Work("ci", "platform", "fix-test", "Fix the failing test in build", 7, _CODE),
    Work(
        "ci",
        "platform",
        "release-notes",
        "Write the notes for release",
        1.5,
        (Way("notes", "fast", 0.3, 0.97), Way("loop", "fast", 0.5, 0.93)),
    ),
    Work(
        "helpdesk",
        "support",
        "triage",
        "Triage ticket",
        14,
        (Way("loop", "fast", 0.55, 0.93), Way("orders", "", 0.3, 0.78)),
    ),
    Work(
        "analyst",
        "research",
        "report",
        "Summarise customer interview",
        3,
        (Way("claude", "deep", 2.6, 0.92), Way("loop", "deep", 1.6, 0.88)),
    ),
    Work("crm", "sales", "report", "Prepare a brief for account", 3, (Way("loop", "deep", 1.2, 0.86),)),
)


def write(db: Db) -> None:
    chance, now = random.Random(7), clock.now_ms()
    for days_ago in range(DAYS, -1, -1):
        day_ms = now - now % DAY_MS - days_ago * DAY_MS
        pace = (0.4 if clock.to_datetime(day_ms).weekday() > 4 else 1) * (1.25 - days_ago / DAYS / 2)
        for work in WORK:
            for _ in range(round(work.a_day * pace * chance.uniform(0.75, 1.25))):
                if (at_ms := day_ms + chance.randrange(6 * HOUR_MS, 19 * HOUR_MS)) < now - HOUR_MS:
                    _write_task(db, work, chance.choice(work.ways), at_ms, chance)


def _write_task(db: Db, work: Work, way: Way, at_ms: int, chance: random.Random) -> None:
    labels = {"project": chance.choice(("checkout", "checkout", "mobile", "search"))}
    route = [{"executor": way.executor, "verdict": "chosen", "reason": "Sample data."}]
    spec = TaskSpec([], labels, 10 * NANO, 50, 900, [way.executor], route, trace_id=f"{chance.getrandbits(128):032x}")
    task_id, state = f"task_{at_ms * 1000:013x}{chance.getrandbits(48):012x}", TaskState(steps=STEPS, model=way.model)
    task = Task(task_id, work.principal, work.team, work.kind, way.executor, spec, state)
    row = LedgerRow(
        *(at_ms, "outcome", "metered", work.principal, work.team, dumps(labels), spec.trace_id, task_id, 1),
        *(work.kind, way.executor, way.model),
        cost_centre=COST_CENTRES[work.team],
        payers=dumps({work.principal: [work.principal, f"team:{work.team}", "org:acme"]}),
    )
    charges = [_charge(row, way, chance) for _ in range(STEPS if way.model else 1)]
    cost, duration_ms = sum(charge.cost for charge in charges), int(way.usd * chance.uniform(40_000, 90_000))
    succeeded = chance.random() < way.success_rate
    outcome = "rejected" if not succeeded else "unverified" if work.kind == "release-notes" else "verified"
    ending = row._replace(outcome=outcome, stop_reason="done" if succeeded else "check_failed")
    for entry in (*charges, ending):
        rows.append(db, entry)
    holds.add(db, [task_account(task_id, spec.max_cost)], "spent", cost)
    estimated = sum(charge.cost for charge in charges if charge.basis == "estimated")
    if estimated:
        db.run("UPDATE balances SET estimated = ? WHERE account = ?", estimated, task_id)
    amounts = {"attempts": 1, outcome: 1, "cost": cost, "failed_cost": 0 if succeeded else cost}
    outcomes.add(db, task, at_ms, amounts | {"duration_ms": duration_ms, "estimated": estimated})
    _write_journal(db, task, f"{work.title} {chance.randrange(1000, 9999)} (sample)", ending, at_ms + duration_ms)


def _charge(row: LedgerRow, way: Way, chance: random.Random) -> LedgerRow:
    if not way.model:
        return row._replace(type="executor", basis="flat", cost=int(way.usd * NANO))
    rate = NANO_PER_TOKEN[way.model]
    fresh = int(way.usd * NANO / STEPS * chance.uniform(0.5, 1.5) / rate / 1.8)
    cached, written = fresh * 3, fresh // 10
    basis: Basis = "estimated" if chance.random() < 0.012 else "metered"
    cost = fresh * rate + cached * rate // 10 + written * rate * 5
    call = row._replace(type="model", basis=basis, provider="main", cost=cost)
    return call._replace(input_tokens=fresh + cached, cache_read_tokens=cached, output_tokens=written)


def _write_journal(db: Db, task: Task, title: str, ending: LedgerRow, ended_ms: int) -> None:
    status = "succeeded" if ending.stop_reason == "done" else "failed"
    verdict = {"status": status, "outcome": ending.outcome, "stop_reason": ending.stop_reason}
    columns = {name: getattr(task, name) for name in ("id", "principal", "team", "kind", "executor")} | verdict
    columns |= {"title": title, "spec": dumps(task.spec), "state": state_as_stored(task.state)}
    columns |= {"created_ms": ending.at_ms, "ended_ms": ended_ms, "result_seq": 2, "last_seq": 2}
    db.run(f"INSERT INTO tasks ({', '.join(columns)}) VALUES ({marks([*columns])})", *columns.values())
    result = verdict | {"output": "This task is sample data: nothing ran, so it has no steps."}
    db.many(
        "INSERT INTO events (task_id, seq, at_ms, type, data) VALUES (?, ?, ?, ?, ?)",
        [
            (task.id, 1, ending.at_ms, TaskSubmitted.type, dumps({"input": title})),
            (task.id, 2, ended_ms, TaskEnded.type, dumps(result)),
        ],
    )
