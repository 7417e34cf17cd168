import base64
import io
import json
import os
import runpy
import zipfile

import pytest

from broker.cli.commands.replay import submitted_request
from broker.client import Client
from broker.journal import archives
from broker.store.migrations import SCHEMA
from broker.testing import calls, says
from tests.support import events_of, file_of, sql, submit

CONTENT = os.urandom(700_000)


@pytest.fixture(scope="module")
def packed():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("data.bin", CONTENT)
    return file.getvalue()


def workspace(packed):
    # In lines, so that a part ends in the middle of a group of four.
    return {"archive": base64.encodebytes(packed).decode()}


def stored(broker):
    return {row["task_id"] for row in sql(broker, "SELECT task_id FROM archive_parts")}


def download(broker, task):
    return broker.client("app").get(f"/v1/tasks/{task['id']}/archive")


def test_an_archive_is_kept_apart_from_the_request_and_comes_back_whole(broker, packed):
    task = submit(broker, workspace=workspace(packed))
    assert events_of(broker, task)[0]["data"]["workspace"] == {
        "archive": {"base64_chars": len(workspace(packed)["archive"])}
    }
    assert broker.client("app").get(f"/v1/tasks/{task['id']}/files/data.bin").content == CONTENT
    assert download(broker, task).content == packed
    with Client(broker.url, broker.key("app")) as client:
        assert base64.b64decode(submitted_request(client, task["id"])["workspace"]["archive"]) == packed

    assert broker.client("admin").post("/v1/erasures", json={"task": task["id"]}).is_success
    assert not stored(broker)
    assert download(broker, task).json()["code"] == "no_archive"


def test_a_retry_is_told_from_another_archive_of_the_same_size(broker, packed):
    def send(content):
        body = {"input": "Do it.", "workspace": workspace(content)}
        return broker.client("app").post("/v1/tasks", json=body, headers={"Idempotency-Key": "one"}).json()

    assert {send(packed)["id"], send(packed)["id"]} == stored(broker)
    assert len(stored(broker)) == 1
    assert send(packed[::-1])["code"] == "idempotency_key_reused"


def test_a_refused_task_leaves_no_archive(start, packed):
    broker = start("p, *, run, executor/loop, deny\n")
    reply = broker.client("app").post("/v1/tasks", json={"input": "Do it.", "workspace": workspace(packed)})
    assert reply.status_code == 403
    assert not stored(broker)


def test_an_upload_that_was_cut_off_is_removed_once_it_is_due(broker):
    store = broker.services.store
    broker.run(archives.upload(store, "task_cut", archives.Upload.of("AAAA")))
    broker.run(archives.remove_loose(store))
    assert stored(broker) == {"task_cut"}
    sql(broker, "UPDATE loose_archives SET due_ms = 0 RETURNING task_id")
    broker.run(archives.remove_loose(store))
    assert not stored(broker)


def test_an_archive_in_an_old_event_is_moved_out(broker, provider, packed):
    provider.script = [calls("write_file", {"path": "a", "content": "b"}), says("ok")]
    task = submit(broker, workspace=workspace(packed), files={"archive": "only a name"})
    bystander = submit(broker, files={"archive": "only a name"})
    before = events_of(broker, task), events_of(broker, bystander)
    old = json.dumps(before[0][0]["data"] | {"workspace": workspace(packed)}, separators=(",", ":"))

    def as_released_then_migrated(db):
        db.run("DELETE FROM archive_parts")
        db.run("UPDATE events SET data = ? WHERE task_id = ? AND seq = 1", old, task["id"])
        runpy.run_path(str(SCHEMA / "402_move_archives.py"))["migrate"](db)

    async def write():
        await broker.services.store.write(as_released_then_migrated)

    broker.run(write())
    assert (events_of(broker, task), events_of(broker, bystander)) == before
    assert download(broker, task).content == packed
    assert file_of(broker, task, "a") == "b"
