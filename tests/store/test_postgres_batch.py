"""A batch whose connection is lost is applied exactly once, or fails whole."""

import psycopg
import pytest

from broker.config import Config
from broker.store import StoreUnavailable, open_store
from broker.store.postgres_db import PostgresDb
from tests.store.test_postgres import add, names


@pytest.fixture
def url(backend):
    return backend("postgresql")["database"]


@pytest.fixture
async def store(tmp_path, url):
    store = await open_store(Config(data_dir=tmp_path, database=url))
    await store.join(alone=False)
    yield store
    await store.close()


def count(db):
    """A write that would show if it were made twice."""
    db.run("UPDATE chain_head SET seq = seq + 1")


def counted(db):
    return db.one("SELECT seq FROM chain_head")["seq"]


def restart(postgres):
    postgres.stop()
    postgres.start()


@pytest.mark.parametrize("has_more", [True, False])
async def test_it_goes_on_after_a_restart_and_no_unit_runs_twice(store, postgres, has_more):
    runs = []

    def undone(db):
        add(db, "undone")
        raise ValueError

    def unit(db):
        runs.append(names(db))
        count(db)
        db.many("INSERT INTO teams (name) VALUES (?)", iter([["a"], ["b"]]))
        restart(postgres)
        return names(db) if has_more else ["a", "b"]

    failing, writing = store.write(undone), store.write(unit)
    assert (await writing, runs) == (["a", "b"], [[]])
    assert isinstance(failing.exception(), ValueError)
    assert (await store.read(names), await store.read(counted)) == (["a", "b"], 1)


async def test_a_commit_whose_answer_is_lost_is_found_and_not_repeated(store, postgres, monkeypatch):
    script = PostgresDb.script

    def lose_the_answer(db, *statements):
        script(db, *statements)
        if "COMMIT" in statements:
            monkeypatch.undo()
            restart(postgres)
            script(db, "SELECT 1")

    monkeypatch.setattr(PostgresDb, "script", lose_the_answer)
    await store.write(count)
    assert PostgresDb.script is script and await store.read(counted) == 1


@pytest.mark.parametrize("then", ["commits", "writes", "swallows the error"])
async def test_it_fails_whole_if_another_writer_has_changed_what_it_read(store, postgres, url, then):
    def unit(db):
        count(db)
        names(db)
        restart(postgres)
        with psycopg.connect(url) as other:
            other.execute("INSERT INTO teams (name) VALUES ('other')")
        try:
            if then != "commits":
                add(db, "mine")
        except psycopg.OperationalError:
            if then == "writes":
                raise

    with pytest.raises(StoreUnavailable):
        await store.write(unit)
    await store.write(add, "later")
    assert (await store.read(names), await store.read(counted)) == (["later", "other"], 0)
