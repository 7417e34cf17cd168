"""Submodules and LFS files, from private repositories on a real Gitea."""

import os
import shutil

from broker.store import StoreUnavailable
from broker.testing.gitea import Repository
from broker.workspaces import checkout
from tests.support import events_of, need, submit
from tests.workspaces.test_workspaces import git


def test_a_clone_has_its_submodules_and_lfs_files_and_a_change_to_either_is_not_delivered(
    with_forge, gitea, repo, provider, tmp_path
):
    need(not shutil.which("git-lfs") and "git-lfs is not installed.")
    library, folder = Repository(gitea, "library", {"lib.txt": "pinned\n"}), tmp_path / "clone"
    pinned = library.head("main")
    library.commit("owner", "main", {"lib.txt": "newer\n"})
    alone = {"env": {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}}
    git(tmp_path, "clone", repo.url.replace("//", f"//owner:{gitea.tokens['owner']}@"), folder, **alone)
    git(folder, "lfs", "install", "--local", **alone)
    git(folder, "lfs", "track", "*.bin", **alone)
    (folder / "model.bin").write_text("weights\n")
    relative = library.url.rpartition("/")[2]
    (folder / ".gitmodules").write_text(f'[submodule "lib"]\npath = vendor/lib\nurl = ../{relative}\n')
    git(folder, "add", ".", **alone)
    git(folder, "update-index", "--add", "--cacheinfo", f"160000,{pinned},vendor/lib", **alone)
    git(folder, "commit", "-m", "more", **alone)
    git(folder, "push", **alone)

    broker, source = with_forge(), {"git": repo.url}
    look = f"$ cat model.bin vendor/lib/lib.txt; git status --porcelain; grep -rl {gitea.tokens['bot'][:12]} .; true"
    for _ in ("cloned", "cached"):
        task = submit(broker, look, workspace=source)
        assert events_of(broker, task, "task.workspace_ready")[0]["data"] == {"commit": repo.head("main")}
        assert ">\nweights\npinned\n\n<" in provider.asked[-1].tool_results[0]
    for path, cause in (("vendor/lib/lib.txt", "is in a submodule"), ("model.bin", "is kept in LFS")):
        task = submit(broker, f"$ echo mine > {path}", workspace=source, deliver="pull_request")
        assert f"{path} {cause}" in task["error"]
    assert not repo.pulls()

    library.call("owner", "DELETE", "/collaborators/bot")
    task = submit(broker, "$ ls -A vendor/lib | wc -l", workspace=source)
    assert "Submodule vendor/lib" in events_of(broker, task, "task.workspace_ready")[0]["data"]["left_out"][0]
    assert ">\n0\n" in provider.asked[-1].tool_results[0]


def test_a_clone_that_meets_an_outage_of_the_store_is_made_again(with_forge, repo, monkeypatch):
    permit, outages = checkout.permitted_addresses, [StoreUnavailable(OSError("The disk is full."))]

    async def fail_once(*arguments):
        if outages:
            raise outages.pop()
        return await permit(*arguments)

    monkeypatch.setattr(checkout, "permitted_addresses", fail_once)
    task = submit(with_forge(), "$ true", workspace={"git": repo.url})
    assert (task["status"], outages) == ("succeeded", [])


def test_the_patch_of_a_clone_applies_whatever_git_does_to_a_file(with_forge, gitea, repo, tmp_path):
    need(not shutil.which("git-lfs") and "git-lfs is not installed.")
    folder, alone = tmp_path / "clone", {"env": {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}}
    git(tmp_path, "clone", repo.url.replace("//", f"//owner:{gitea.tokens['owner']}@"), folder, **alone)
    git(folder, "lfs", "install", "--local", **alone)
    for step in ("clean", "smudge"):
        git(folder, "config", f"filter.upper.{step}", "cat")
    cases = {
        "filter=lfs diff=lfs merge=lfs -text": (b"\0weights", b"\0better"),
        "filter=lfs -text": (b"one\n", b"one\ntwo\n"),
        "filter=upper": (b"one\n", b"two\n"),
        "working-tree-encoding=UTF-16LE": ("one\n".encode("utf-16-le"), "two\n".encode("utf-16-le")),
        "text eol=crlf": (b"one\r\n", b"one\r\ntwo\r\n"),
        "text eol=crlf -diff": (b"\0one\r\n", b"\0two\r\n"),
    }
    (inner := folder / "sub").mkdir()
    rules = "".join(f"*.{number} {attributes}\n" for number, attributes in enumerate(cases))
    (inner / ".gitattributes").write_text(f"{rules}*.c ident\n")
    (inner / "main.c").write_text("$Id$\n")
    work = ["cd sub", "echo two >> main.c"]
    for number, (old, new) in enumerate(cases.values()):
        for name in ("changed", "deleted"):
            (inner / f"{name}.{number}").write_bytes(old)
        escaped = "".join(f"\\{byte:03o}" for byte in new)
        work += [f"printf '{escaped}' | tee changed.{number} > added.{number}", f"rm deleted.{number}"]
    git(folder, "add", ".", **alone)
    git(folder, "commit", "-m", "more", **alone)
    git(folder, "push", **alone)

    broker = with_forge()
    first = submit(broker, "$ " + "; ".join(work), workspace={"git": repo.url})
    second = submit(broker, "$ echo three >> sub/changed.1", follows=first["id"])
    git(folder, "apply", input=broker.client("app").get(f"/v1/tasks/{first['id']}/patch").content, **alone)
    for number, (_, new) in enumerate(cases.values()):
        assert [(inner / f"{name}.{number}").read_bytes() for name in ("changed", "added")] == [new, new]
    assert not list(inner.glob("deleted.*")) and (inner / "main.c").read_text().endswith("$\ntwo\n")
    path = f"/v1/tasks/{second['id']}/patch"
    git(folder, "apply", input=broker.client("app").get(path).content, **alone)
    assert (inner / "changed.1").read_text() == "one\ntwo\nthree\n"
    assert " two\n+three\n" in broker.client("app").get(path, params={"as_checked_out": True}).text
