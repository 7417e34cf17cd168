"""The benchmarks fill their sample database with SQL of their own, which a migration can leave behind."""

from contextlib import closing

from benchmarks import sample_ledger
from broker.store.sqlite import SqliteDb


def test_it_is_built_on_todays_schema(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_ledger, "CACHE", tmp_path)
    monkeypatch.setattr(sample_ledger, "BATCH", 50)
    with closing(SqliteDb(sample_ledger.data_dir(50) / "broker.db")) as db:
        assert db.one("SELECT SUM(attempts) AS n FROM outcomes WHERE grain = 'month'")["n"] == 50
