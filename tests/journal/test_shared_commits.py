"""Writes that a task does not wait for, and files that it does not write."""

import asyncio

import pytest

from broker import meter
from broker.testing import calls, says
from broker.tools import execution
from tests.support import assert_nothing_held, ended, events_of, file_of, items, ledger, submit


def test_a_settlement_that_the_store_loses_leaves_no_gap_in_the_journal(broker, provider, monkeypatch):
    driver, settled, lost = broker.services.store._driver, [], asyncio.Event()
    commit, settle, run = driver.commit, meter.record_settlement, execution.run

    def note_settling(*args):
        settled.append(1)
        settle(*args)

    def fail_once(db):
        if settled and not lost.is_set():
            lost.set()
            raise db.outage[0]("the disk is gone")

    async def unreliable_commit(units):
        batch = await commit([*units, fail_once])
        batch.outcomes.pop()
        return batch

    async def run_once_lost(*args):
        await lost.wait()
        return await run(*args)

    monkeypatch.setattr(meter, "record_settlement", note_settling)
    monkeypatch.setattr(driver, "commit", unreliable_commit)
    monkeypatch.setattr(execution, "run", run_once_lost)
    provider.script = [calls("read_file", {"path": "a"}), says("ok")]
    task = ended(broker, submit(broker, files={"a": "alpha"}))
    steps = [event["type"] for event in events_of(broker, task) if event["type"].startswith(("model", "tool"))]
    call = ["model.requested", "model.replied"]
    assert steps == ["model.requested", *call, "tool.requested", "tool.finished", *call]
    assert [row["basis"] for row in ledger(broker, "model")] == ["estimated", "metered", "metered"]
    assert_nothing_held(broker)


def test_a_write_behind_is_committed_even_if_no_other_follows(broker):
    async def write_and_wait():
        return await broker.services.store.write_behind(lambda db: db.run("INSERT INTO teams (name) VALUES ('a')"))

    assert broker.run(write_and_wait()) == 1


@pytest.mark.parametrize("changes", [False, True])
def test_given_files_reach_the_disk_only_when_they_have_to(broker, provider, changes):
    write = [calls("write_file", {"path": "b", "content": "beta"})] * changes
    provider.script = [calls("read_file", {"path": "docs/a"}), *write, says("ok")]
    task = submit(broker, files={"./docs//a": "alpha"})
    assert events_of(broker, task, "tool.finished")[0]["data"]["result"]["text"] == "alpha"
    assert (file_of(broker, task, "docs/a"), file_of(broker, task, "b")) == ("alpha", "beta" if changes else None)
    assert (broker.services.runtime.config.data_dir / "workspaces" / task["id"]).exists() == changes
    listed = items(broker.client("app"), f"/v1/tasks/{task['id']}/files")
    assert [file["path"] for file in listed] == ["b"] * changes + ["docs/a"]
