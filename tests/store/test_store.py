import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from orjson import loads

from broker.config import Config
from broker.errors import SetupError
from broker.journal.conversation import Conversations, Encoded, rebuild
from broker.store import open_store
from broker.util.jsontext import dumps


@pytest.fixture
def config(tmp_path, backend):
    return Config(data_dir=tmp_path, **backend())


@pytest.fixture
async def store(config):
    store = await open_store(config)
    yield store
    await store.close()


async def test_a_failing_unit_is_undone_alone_with_all_that_it_deferred(store):
    flushed, heard = [], []
    store.subscribe("team", heard.append)

    def flush(db, names):
        flushed.append(names)

    def add(db, name):
        db.run("INSERT INTO teams (name) VALUES (?)", name)
        db.at_commit(flush, name)
        db.announce("team", name)
        if name == "b":
            raise LookupError

    results = await asyncio.gather(*(store.write(add, name) for name in "abc"), return_exceptions=True)
    assert [type(result) for result in results] == [type(None), LookupError, type(None)]
    assert [row["name"] for row in await store.report(lambda db: db.all("SELECT name FROM teams ORDER BY name"))] == [
        "a",
        "c",
    ]
    assert (flushed, heard) == ([["a", "c"]], ["a", "c"])


async def test_each_kind_of_change_outlives_the_failures_around_it_once(store):
    def count(db, fails):
        db.run("UPDATE chain_head SET seq = seq + 1")
        db.many("UPDATE chain_head SET seq = seq + ?", iter([(4,), (6,)]))
        [row] = db.all("UPDATE chain_head SET seq = seq + 100 RETURNING seq")
        if fails:
            raise LookupError
        return row["seq"]

    writes = [store.write(count, fails) for fails in (True, False, False, True, True, False, True)]
    results = await asyncio.gather(*writes, return_exceptions=True)
    assert [result for result in results if isinstance(result, int)] == [111, 222, 333]
    assert await store.read(lambda db: db.one("SELECT seq FROM chain_head")["seq"]) == 333


async def test_a_database_from_a_newer_release_is_refused(store, config):
    await store.write(lambda db: db.run("INSERT INTO migrations (name, at_ms) VALUES ('999_later', 0)"))
    with pytest.raises(SetupError, match="newer release"):
        await open_store(config)


def journal(requests):
    conversations, events = Conversations(), []
    for number, request in enumerate(requests):
        encoded = Encoded.of(f"call{number}", request, "messages")
        delta = loads(dumps(conversations.delta(encoded)))
        events.append(SimpleNamespace(call_id=encoded.call_id, request=delta))
        conversations.remember(encoded)
    return events


small = st.integers(0, 2)


@given(st.lists(st.fixed_dictionaries({}, optional={"messages": st.lists(small) | small, "tools": small, "n": small})))
def test_every_request_can_be_rebuilt(requests):
    events = journal(requests)
    assert [rebuild(events, f"call{number}") for number in range(len(requests))] == requests


def test_a_conversation_is_stored_once_even_between_side_calls():
    requests = []
    for length in range(1, 100):
        requests += [{"messages": list(range(length))}, {"messages": [f"title {length}"]}]
    assert sum(len(event.request["added"]) for event in journal(requests)) == len(requests)
