"""What only the PostgreSQL driver has to get right."""

import asyncio
import threading

import pytest

from broker.config import Config
from broker.errors import BrokerError, SetupError
from broker.store import StoreUnavailable, open_store
from broker.testing import calls, says
from broker.util.ids import new_id
from tests.support import assert_nothing_held, billed, ended, eventually, file_of, ledger, submit, total


@pytest.fixture
async def stores(tmp_path, backend):
    config = Config(data_dir=tmp_path, **backend("postgresql"))
    opened = await asyncio.gather(open_store(config), open_store(config))
    yield opened
    for store in opened:
        await store.close()


def add(db, name):
    db.run("INSERT INTO teams (name) VALUES (?)", name)


def names(db):
    return [row["name"] for row in db.all("SELECT name FROM teams WHERE name NOT LIKE '?%' ORDER BY name")]


async def test_text_sorts_by_bytes_and_a_refused_statement_fails_alone(stores):
    store = stores[0]
    results = await asyncio.gather(*(store.write(add, name) for name in [*"aBa_", "\0"]), return_exceptions=True)
    assert [bool(result) for result in results] == [False, False, True, False, True]
    assert isinstance(results[-1], BrokerError)
    assert await stores[1].read(names) == ["B", "_", "a"]


async def test_more_notices_than_one_notification_holds_reach_other_nodes(stores):
    heard, own, keys = [], [], [f"it's \\ {number:040}" for number in range(1000)]
    for store in stores:
        await store.join(alone=False)
    stores[1].subscribe("topic", heard.append)
    stores[1].subscribe("topic", own.append, own_only=True)
    with stores[1].watch("topic", keys[-1]) as last:
        await stores[0].write(lambda db: [db.announce("topic", key) for key in keys])
        await last.next(60)
    assert (heard, own) == (keys, [])


async def test_a_node_that_freezes_in_a_batch_loses_it_and_the_lock(stores):
    inside, thawed = threading.Event(), threading.Event()

    def freeze(db):
        add(db, "frozen")
        inside.set()
        thawed.wait(60)

    frozen = stores[0].write(freeze)
    await asyncio.to_thread(inside.wait)
    await stores[1].write(add, "other")
    thawed.set()
    with pytest.raises(StoreUnavailable):
        await frozen
    await stores[0].write(add, "thawed")
    assert await stores[0].read(names) == ["other", "thawed"]


@pytest.mark.parametrize("event", ["model.requested", "model.replied", "tool.requested", "tool.finished", "task.ended"])
def test_a_commit_whose_answer_is_lost_repeats_nothing(start, provider, backend, monkeypatch, event):
    broker = start(**backend("postgresql"))
    driver, lost = broker.services.store._driver, []
    commit = driver.commit

    async def commit_and_lose_the_answer(units):
        batch = await commit(units)
        if not lost and await driver.read(lambda db: db.all("SELECT seq FROM events WHERE type = ?", event)):
            lost.append(event)
            raise StoreUnavailable(ConnectionError())
        return batch

    monkeypatch.setattr(driver, "commit", commit_and_lose_the_answer)
    provider.script = [calls("edit_file", {"path": "log", "old": "|", "new": "x|"}), says("ok")]
    task = ended(broker, submit(broker, wait=0, files={"log": "|"}))
    assert (lost, task["output"], len(provider.asked)) == ([event], "ok", 2)
    # A reply may share its commit with the intent of the tool that it calls.
    assert file_of(broker, task, "log") in {"tool.requested": ["|"], "model.replied": ["|", "x|"]}.get(event, ["x|"])
    assert total(ledger(broker)) >= billed(provider) and len(ledger(broker, "outcome")) == 1
    assert_nothing_held(broker)


def test_a_task_whose_acceptance_was_not_heard_still_runs(start, backend, monkeypatch):
    broker = start(**backend("postgresql"))
    store, app = broker.services.store, broker.client("app")
    commit, lost = store._driver.commit, []

    async def commit_and_lose_the_answer(units):
        batch = await commit(units)
        if not lost and await store.read(lambda db: db.all("SELECT id FROM tasks")):
            lost.append(batch)
            raise StoreUnavailable(ConnectionError())
        return batch

    monkeypatch.setattr(store._driver, "commit", commit_and_lose_the_answer)
    assert app.post("/v1/tasks", json={"input": "x"}).status_code == 503
    eventually(lambda: app.get("/v1/tasks").json()["items"][0]["status"] == "succeeded")


def test_a_bad_address_or_a_missing_grant_is_named_without_the_password(start, postgres):
    with pytest.raises(SetupError, match="percent-encode") as error:
        start(database=postgres.url("x").replace("broker@", "broker:made%zzup@"))
    assert "made" not in str(error.value)
    postgres.execute(f"CREATE ROLE {(role := new_id('role'))} LOGIN")
    with pytest.raises(StoreUnavailable, match="permission denied for schema"):
        start(database=postgres.new_database().replace("broker@", f"{role}@"))
