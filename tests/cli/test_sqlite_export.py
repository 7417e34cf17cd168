import json
import os
import subprocess
import sys
from decimal import Decimal

from sqlite_utils import Database

from tests.support import ledger, submit, total


def export(broker, principal, *options):
    env = {"PATH": os.environ["PATH"], "BROKER_URL": broker.url, "BROKER_KEY": broker.key(principal)}
    argv = [sys.executable, "-m", "broker", "export", "--format", "sqlite", *options]
    return subprocess.run(argv, env=env, capture_output=True, text=True).stderr


def test_it_holds_the_rows_and_outcomes_that_the_caller_may_read(broker, tmp_path):
    mine = submit(broker, "A secret prompt.", labels={"city": "Köln"}, checks=[{"contains": "Done"}])
    theirs, path = submit(broker, by="other"), tmp_path / "out" / "ledger.db"
    path.parent.mkdir()

    def exported(principal, *options):
        assert export(broker, principal, "-o", path, *options) == ""
        with Database(path) as db:
            return list(db["ledger"].rows), list(db["outcomes"].rows)

    (rows, outcomes), expected = exported("finance"), ledger(broker)
    assert Decimal(sum(row.pop("cost_nano_usd") for row in rows)).scaleb(-9) == total(expected) > 0
    decoded = [row | {name: json.loads(row[name]) for name in ("labels", "detail")} for row in rows]
    assert decoded == [row | {"cost_usd": float(row["cost_usd"])} for row in expected]
    assert [(row["task_id"], row["outcome"], row["cost_usd"]) for row in outcomes] == [
        (mine["id"], "verified", float(mine["cost_usd"])),
        (theirs["id"], "unverified", float(theirs["cost_usd"])),
    ]
    assert b"secret" not in path.read_bytes()

    assert [{row["task_id"] for row in table} for table in exported("other")] == [{theirs["id"]}] * 2
    assert theirs["id"].encode() in path.read_bytes() and mine["id"].encode() not in path.read_bytes()
    assert exported("finance", "--to", "2020-01") == ([], [])
    assert os.listdir(path.parent) == ["ledger.db"]


def test_a_failed_export_says_why_and_keeps_the_older_file(broker, tmp_path):
    (path := tmp_path / "ledger.db").write_text("older")
    assert "-o ledger.db" in export(broker, "finance")
    assert "cannot be written" in export(broker, "finance", "-o", tmp_path / "missing" / "ledger.db")
    assert "must be after" in export(broker, "finance", "-o", path, "--from", "2027-02", "--to", "2027-01")
    assert path.read_text() == "older"
