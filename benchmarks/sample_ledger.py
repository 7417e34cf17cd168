"""A year of a company's ledger, written by the broker's own code and cached, since it takes minutes."""

import hashlib
import random
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.stage import CACHE
from broker import clock
from broker.jsontext import dumps
from broker.ledger import holds, rows
from broker.ledger.budgets import task_account
from broker.ledger.rows import LedgerRow
from broker.store.migrations import SCHEMA, migrate
from broker.store.sqlite import SqliteDb

ROWS = 5_000_000
TASKS = ROWS // 4
BATCH = 5000
START_MS, END_MS = (clock.to_ms(datetime(year, 1, 1, tzinfo=UTC)) for year in (2026, 2027))
PRICES = {"input": "1.00", "cache_read": "0.10", "cache_write": "1.25", "cache_write_1h": "2.00", "output": "5.00"}


def data_dir() -> Path:
    """Tables that are added later are made when the broker starts, so only the ledger's own schema names the cache."""
    version = hashlib.sha256((SCHEMA / "020_ledger.sql").read_bytes()).hexdigest()[:12]
    folder = CACHE / f"ledger-{version}"
    if not (folder / "broker.db").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (draft := folder / "draft.db").unlink(missing_ok=True)
        _build(draft)
        draft.rename(folder / "broker.db")
    _renew_other_tables(folder / "broker.db")
    return folder


def _build(path: Path) -> None:
    db, chance = SqliteDb(path, "journal_mode = MEMORY", "synchronous = OFF", "cache_size = -200000"), random.Random(1)
    migrate(db)
    for first in range(0, TASKS, BATCH):
        db.run("BEGIN")
        [(_, error)] = db.apply(
            [lambda db, first=first: [_task(db, n, chance) for n in range(first, first + BATCH)]]
        ).outcomes
        if error:
            raise error
        db.run("COMMIT")
    db.close()


def _renew_other_tables(path: Path) -> None:
    kept = ("chain_head", "ledger", "rollups", "audit", "balances", "budget_terms", "holds", "abandoned_holds")
    db = SqliteDb(path)
    teams = [(row["team"],) for row in db.all("SELECT DISTINCT team FROM rollups WHERE grain = 'month'")]
    for table in db.all("SELECT name FROM sqlite_master WHERE type = 'table'"):
        if table["name"] not in (*kept, "stored_ids", "migrations") and not table["name"].startswith("sqlite_"):
            db.run(f"DROP TABLE {table['name']}")
    db.run("DELETE FROM migrations WHERE name <> '020_ledger'")
    migrate(db)
    db.many("INSERT INTO teams (name) VALUES (?)", teams)
    db.close()


def _task(db: SqliteDb, number: int, chance: random.Random) -> None:
    """200 principals in 20 teams, each with 3 kinds of task on 2 of 6 models. A third of tasks have a label."""
    person, kind = chance.randrange(200), chance.randrange(3)
    principal, team, model = f"person{person}", f"team{person % 20}", (person + chance.randrange(2)) % 6
    labels = {"project": f"project{person % 50}"} if chance.random() < 1 / 3 else {}
    at_ms = START_MS + (END_MS - START_MS) * number // TASKS
    outcome = LedgerRow(
        *(at_ms, "outcome", "metered", principal, team, dumps(labels), f"{chance.getrandbits(128):032x}"),
        *(f"task_{number:026}", 1, f"kind{kind}", f"executor{kind}"),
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
