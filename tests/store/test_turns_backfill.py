"""Follow-ups that release 0.1.0 stored are in their threads after the upgrade."""

import pytest

from broker.config import Config
from broker.journal import threads
from broker.store import open_store
from tests.store.test_format_1 import IDS, lay_out_data


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_a_follow_up_is_in_the_thread_of_its_task(backend, tmp_path, database):
    url = backend(database).get("database")
    lay_out_data(tmp_path, url)
    thread, alone = [IDS["edited"], IDS["follow_up"]], IDS["parent"]
    store = await open_store(Config(data_dir=tmp_path, database=url))
    found = await store.read(threads.through, [*thread, alone])
    whole = await store.read(threads.title_and_cost, thread)
    spent = await store.read(lambda db: db.all("SELECT spent FROM balances WHERE account IN (?, ?)", *thread))
    await store.close()
    assert found == {thread[0]: thread, thread[1]: thread, alone: [alone]}
    assert whole["spent"] == spent[0]["spent"] + spent[1]["spent"] > 0
