"""A year of a company's ledger and tasks, written by the broker's own code and cached, since it takes minutes."""

import hashlib
import random
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import sample_tasks
from benchmarks.stage import CACHE
from broker.ledger import holds, rows
from broker.ledger.budgets import task_account
from broker.ledger.rows import LedgerRow
from broker.store.migrations import SCHEMA, migrate
from broker.store.sqlite import SqliteDb
from broker.util import clock
from broker.util.jsontext import dumps

ROWS = 5_000_000
TASKS = ROWS // 4
BATCH = 5000
START_MS, END_MS = (clock.to_ms(datetime(year, 1, 1, tzinfo=UTC)) for year in (2026, 2027))
HASTY = ("journal_mode = MEMORY", "synchronous = OFF", "cache_size = -200000")
PRICES = {"input": "1.00", "cache_read": "0.10", "cache_write": "1.25", "cache_write_1h": "2.00", "output": "5.00"}


def data_dir(tasks: int = TASKS) -> Path:
    """A change to the schema builds it again."""
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SCHEMA.glob("[0-9]*.*")))).hexdigest()[:12]
    folder = CACHE / f"ledger-{version}-{tasks}"
    if not (folder / "broker.db").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (draft := folder / "draft.db").unlink(missing_ok=True)
        _build(draft, tasks)
        draft.rename(folder / "broker.db")
    return folder


def _build(path: Path, tasks: int) -> None:
    db, chance = SqliteDb(path, *HASTY), random.Random(1)
    migrate(db)
    for first in range(0, tasks, BATCH):
        db.run("BEGIN")
        [(_, error)] = db.apply(
            [lambda db, first=first: [_task(db, n, tasks, chance) for n in range(first, first + BATCH)]]
        ).outcomes
        if error:
            raise error
        db.run("COMMIT")
    db.run("INSERT INTO teams (name) SELECT DISTINCT team FROM rollups WHERE grain = 'month' ON CONFLICT DO NOTHING")
    sample_tasks.fill(db)
    db.close()


def _task(db: SqliteDb, number: int, tasks: int, chance: random.Random) -> None:
    """200 principals in 20 teams, each with 3 kinds of task on 2 of 6 models. A third of tasks have a label."""
    person, kind = chance.randrange(200), chance.randrange(3)
    principal, team, model = f"person{person}", f"team{person % 20}", (person + chance.randrange(2)) % 6
    labels = {"project": f"project{person % 50}"} if chance.random() < 1 / 3 else {}
    at_ms = START_MS + (END_MS - START_MS) * number // tasks
    outcome = LedgerRow(
        *(at_ms, "outcome", "metered", principal, team, dumps(labels), f"{chance.getrandbits(128):032x}"),
        *(f"task_{at_ms * 1000:013x}{number:012x}", 1, f"kind{kind}", f"executor{kind}"),
        cost_centre=f"CC-{person % 5}",
        payers=dumps({principal: [principal, f"team:{team}"]}),
    )
    cost = 0
    for step in range(3):
        read, written = int(chance.lognormvariate(8, 1)), int(chance.lognormvariate(5, 1))
        call = outcome._replace(
            type="model",
            model=f"model{model}",
            provider=f"provider{model % 3}",
            cost=read * 1000 + written * 5000,
            input_tokens=read,
            output_tokens=written,
            request_id=f"req_{number:020}{step}",
            detail=dumps({"call_id": f"call_{number:025}{step}", "purpose": "main", "usd_per_million": PRICES}),
        )
        rows.append(db, call)
        cost += call.cost
    rows.append(db, outcome._replace(outcome="unverified", stop_reason="done"))
    holds.add(db, [task_account(outcome.task_id, 0)], "spent", cost)
