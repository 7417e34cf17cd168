"""Estimates that release 0.1.0 booked show as estimates after the upgrade."""

import sqlite3

import psycopg
import pytest

from broker.config import Config
from broker.store import open_store
from tests.store.test_format_1 import IDS, lay_out_data


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_tasks_their_parents_and_outcomes_get_their_estimated_part(backend, tmp_path, database):
    url = backend(database).get("database")
    lay_out_data(tmp_path, url)
    old = psycopg.connect(url) if url else sqlite3.connect(tmp_path / "broker.db")
    first, second = (id for [id] in old.execute(f"SELECT id FROM tasks WHERE parent_id = '{IDS['parent']}'"))
    old.execute(f"UPDATE tasks SET parent_id = '{first}' WHERE id = '{second}'")
    for task, cost in {IDS["parent"]: 1, first: 20, second: 300, IDS["in_call"]: 4000}.items():
        call = f"SELECT MIN(seq) FROM ledger WHERE type = 'model' AND task_id = '{task}'"
        assert old.execute(f"UPDATE ledger SET basis = 'estimated', cost = {cost} WHERE seq = ({call})").rowcount
    old.commit()
    old.close()

    store = await open_store(Config(data_dir=tmp_path, database=url))
    balances = await store.read(lambda db: db.all("SELECT account, estimated FROM balances WHERE estimated <> 0"))
    outcomes = await store.read(lambda db: db.all("SELECT grain, SUM(estimated) AS part FROM outcomes GROUP BY grain"))
    await store.close()
    expected = {IDS["parent"]: 321, first: 320, second: 300, IDS["in_call"]: 4000}
    assert {row["account"]: row["estimated"] for row in balances} == expected
    # Each ended attempt counts its own, and a running task has no outcome yet.
    assert {row["grain"]: row["part"] for row in outcomes} == {"day": 321, "month": 321}
