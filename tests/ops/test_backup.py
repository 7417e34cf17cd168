import json
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from broker.testing import calls, says
from tests.support import assert_nothing_held, ended, eventually, file_of, ledger, refresh, sql, submit


def command(broker, *arguments):
    argv = [sys.executable, "-m", "broker", *map(str, arguments), "--config", broker.config_path, "--json"]
    done = subprocess.run(argv, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr


def write_then_wait(provider):
    gate = threading.Event()
    write = calls("write_file", {"path": "out", "content": "made"})
    provider.script = lambda asked: (
        says("ok", wait_for=gate if asked.prompt == "slow" else None) if asked.step else write
    )
    return gate


@pytest.mark.parametrize(("source", "target"), [("sqlite", "sqlite"), ("postgresql", "cluster")])
def test_a_restored_task_waits_for_an_operator(start, provider, backend, tmp_path, source, target):
    old, gate = start(**{"database": None} | backend(source)), write_then_wait(provider)
    done, slow = submit(old), submit(old, "slow", wait=0)
    eventually(lambda: len(provider.asked) == 4)
    assert command(old, "backup", tmp_path / "saved")["tasks"] == 2
    assert "exists" in command(old, "backup", tmp_path / "saved")
    gate.set()
    ended(old, slow)
    assert "Another broker" in command(old, "restore", tmp_path / "saved")
    old.stop()
    assert "not empty" in command(old, "restore", tmp_path / "saved")

    new = start(**{"database": None} | backend(target))
    new.stop()
    assert command(new, "restore", tmp_path / "saved")["waiting_for_operator"] == 1
    new.start()
    assert (refresh(new, done), file_of(new, done, "out")) == (done, "made")
    new.client("app").post(f"/v1/tasks/{slow['id']}/messages", json={"text": "Go on."})
    assert new.client("app").post(f"/v1/tasks/{slow['id']}/resume").status_code == 403
    assert (refresh(new, slow)["waiting_for"], len(provider.asked)) == ("operator", 4)
    assert_nothing_held(new)

    assert new.client("admin").post(f"/v1/tasks/{slow['id']}/resume").is_success
    assert (ended(new, slow)["status"], file_of(new, slow, "out")) == ("succeeded", "made")
    assert command(new, "ledger", "verify")["ok"]


def test_a_backup_that_is_changed_newer_or_no_backup_is_refused(start, tmp_path):
    old, new = start(), start()
    new.stop()
    submit(old)
    command(old, "backup", saved := tmp_path / "saved")
    for statement, refusal in [
        ("UPDATE ledger SET cost = 0", "does not verify"),
        ("INSERT INTO migrations VALUES ('999_later', 0)", "newer release"),
    ]:
        with closing(sqlite3.connect(saved / "broker.db", isolation_level=None)) as db:
            db.execute(statement)
        assert refusal in command(new, "restore", saved)
    (saved / "broker.db").write_text("Not a database.")
    assert "cannot be read" in command(new, "restore", saved)
    assert "not a backup" in command(new, "restore", tmp_path)
    assert sql(new, "SELECT id FROM tasks") == []
    assert command(new, "backup", tmp_path / "empty")["tasks"] == 0
    assert command(new, "restore", tmp_path / "empty")["tasks"] == 0


def test_an_installation_moves_to_a_cluster_and_goes_on(start, provider, backend):
    broker, gate = start(database=None), write_then_wait(provider)
    done, slow = submit(broker), submit(broker, "slow", wait=0)
    eventually(lambda: len(provider.asked) == 4)
    rows = ledger(broker, task=done["id"])
    broker.stop()
    broker.config_path.write_text(json.dumps(json.loads(broker.config_path.read_text()) | backend("cluster")))
    serve = [sys.executable, "-m", "broker", "serve", "--port", "0", "--config", broker.config_path]
    assert "move-to-postgres" in subprocess.run(serve, capture_output=True, text=True, timeout=60).stderr
    assert command(broker, "move-to-postgres")["tasks"] == 2
    gate.set()
    broker.start()
    assert (ended(broker, slow)["status"], file_of(broker, slow, "out")) == ("succeeded", "made")
    assert (ledger(broker, task=done["id"]), file_of(broker, done, "out")) == (rows, "made")
    assert command(broker, "ledger", "verify")["ok"]
