"""A damaged page is reported as such by a request, by `/readyz` and by `broker doctor`."""

import json
import subprocess
import sys

import pytest

from broker.store import StoreUnavailable
from tests.ops.test_backup import command
from tests.support import sql, submit


def overwrite(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xa5" * size)


def damage_file(broker, name):
    [row] = sql(broker, "SELECT rootpage FROM sqlite_master WHERE name = ?", name)
    overwrite(broker.services.store._driver._path, (row["rootpage"] - 1) * 4096, 4096)


def store_finding(broker):
    argv = [sys.executable, "-m", "broker", "doctor", "--json", "--config", broker.config_path]
    done = subprocess.run(argv, capture_output=True, text=True, env={})
    [finding] = [row for row in json.loads(done.stdout) if row["check"] == "store"]
    assert done.returncode == (finding["status"] == "failed")
    return finding


def assert_damage_is_named(*replies):
    for reply in replies:
        assert (reply.status_code, reply.json()["code"]) == (503, "store_damaged")
        assert "broker restore" in reply.json()["detail"]


@pytest.mark.parametrize("name", ["events", "tasks_by_team", "api_keys"])
def test_a_damaged_page_of_a_file_is_named_everywhere(start, monkeypatch, name):
    broker = start(database=None)
    app = broker.client("app")
    submit(broker)
    broker.stop()
    damage_file(broker, name)
    assert "The database is damaged" in store_finding(broker)["detail"]
    broker.start()
    assert_damage_is_named(app.get("/readyz"))

    broker.stop()
    monkeypatch.setattr("broker.store.sqlite.QUICKLY_CHECKED_BYTES", 0)
    broker.start()
    assert_damage_is_named(app.post("/v1/tasks", json={"input": "x"}), app.get("/readyz"), app.get("/readyz"))
    assert app.get("/healthz").is_success


def test_a_file_that_is_no_database_is_named_and_the_fix_works(start, tmp_path):
    broker = start(database=None)
    submit(broker)
    assert store_finding(broker)["status"] == "ok"
    command(broker, "backup", tmp_path / "saved")
    broker.stop()
    overwrite(path := broker.services.store._driver._path, 0, 100)
    assert "not a database" in store_finding(broker)["detail"]
    with pytest.raises(StoreUnavailable, match="damaged"):
        broker.start()
    path.parent.rename(tmp_path / "damaged")
    assert command(broker, "restore", tmp_path / "saved")["tasks"] == 1
    broker.start()
    assert broker.client("app").get("/readyz").is_success


def test_a_damaged_page_of_postgresql_is_named_everywhere(start, backend, postgres):
    broker = start(**backend("postgresql"))
    app = broker.client("app")
    task = submit(broker)
    broker.stop()
    [row] = sql(broker, "SELECT pg_relation_filepath('events') AS path")
    postgres.execute("CHECKPOINT")
    postgres.stop()
    overwrite(postgres.folder / "data" / row["path"], 0, 8192)
    postgres.start()
    assert "invalid page" in store_finding(broker)["detail"]
    broker.start()
    assert_damage_is_named(app.get(f"/v1/tasks/{task['id']}"), app.get("/readyz"))
