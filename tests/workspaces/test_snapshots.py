import os
import subprocess

from broker.config.operations import StorageConfig
from broker.workspaces import snapshots
from broker.workspaces.bucket import S3Bucket
from broker.workspaces.snapshots import Snapshots
from broker.workspaces.tree import Tree
from broker.workspaces.workspace import Workspace


def test_a_workspace_comes_back_as_it_was_and_only_changes_are_sent(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(snapshots, "UNSETTLED_NS", 0)
    bucket, here = S3Bucket(StorageConfig(**s3.config())), Workspace(tmp_path / "here", "task")
    (tmp_path / "secret").write_text("Not the task's.")
    here.fill({"big": "x" * 3_000_000, "gone": "soon", "empty": "", "a/run": "#!/bin/sh", os.fsdecode(b"\xff"): "odd"})
    here.make_link("link", str(tmp_path / "secret"))
    here.make_folder("hollow")
    (here.root / "a/run").chmod(0o755)
    saver = Snapshots(bucket, here)
    first = saver.save()
    assert saver.save() == first
    (here.root / "gone").unlink()
    here.fill({"new": "small"})
    second = saver.save()
    assert b"".join(bucket.get(f"task/{second}.pack")) == b"small"

    there, earlier = Workspace(tmp_path / "there", "task"), Workspace(tmp_path / "earlier", "task")
    Snapshots(bucket, there).restore(second)
    Snapshots(bucket, earlier).restore(first)
    assert subprocess.run(["diff", "-r", "--no-dereference", here.root, there.root]).returncode == 0
    assert os.access(there.root / "a/run", os.X_OK)
    assert (earlier.root / "gone").read_text() == "soon"


def test_a_file_that_is_as_it_started_is_stored_once(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(snapshots, "UNSETTLED_NS", 0)
    bucket, here = S3Bucket(StorageConfig(**s3.config())), Workspace(tmp_path / "here", "task")
    Tree(here.baseline).fill({"changed": "old", "kept": "same"})
    here.fill({"changed": "new", "kept": "same"})
    saver, there = Snapshots(bucket, here), Workspace(tmp_path / "there", "task")
    name = saver.save()
    os.link(here.baseline / "kept", tmp_path / "shared")
    assert saver.save() == name
    assert b"".join(bucket.get(f"task/{name}.pack")) == b"oldsamenew"
    Snapshots(bucket, there).restore(name)
    assert subprocess.run(["diff", "-r", here.data_dir, there.data_dir]).returncode == 0
