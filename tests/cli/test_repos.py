"""`--repo FOLDER` and `--patch`, in repositories where git converts files."""

import os
import shlex
import subprocess

import pytest

from tests.cli.test_cli import broker_command
from tests.support import need_sandbox, submit
from tests.support.agents import shell_agent
from tests.workspaces.test_workspaces import LOOPBACK, git, remote  # noqa: F401

ROT13 = "tr a-zA-Z n-za-mN-ZA-M"
# As LFS does, it gives git a pointer and keeps the content aside. Its paths are from the top of the repository.
POINTER = """
if [ "$1" = clean ]; then
  cat > .git/incoming; id=$(git hash-object --no-filters .git/incoming); mv .git/incoming .git/$id; echo $id
else
  cat .git/$(cat)
fi
"""


def run_and_apply(start, folder, work, source=("--repo", "."), earlier=None):
    need_sandbox()
    broker = start(LOOPBACK, executors={"sh": shell_agent('eval "$(tail -n 1)"' if earlier else 'eval "$(cat)"')})
    if earlier:
        source = ("--follows", submit(broker, "true", **earlier)["id"])
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("app"), "COLUMNS": "1000"}
    ran = broker_command("run", *source, "--patch", broker.log_path.with_name("out"), work, cwd=folder, env=env)
    assert ran.returncode == 0, ran.stderr
    advice = shlex.split(ran.stderr.partition("Apply the changes with: ")[2])
    applied = subprocess.run(advice, cwd=folder, capture_output=True, text=True)
    assert applied.returncode == 0, applied.stderr


@pytest.fixture
def repo(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    git(repo, "init")
    (repo / "pointer.sh").write_text(POINTER)
    for step in ("clean", "smudge"):
        git(repo, "config", f"filter.rot13.{step}", ROT13)
        git(repo, "config", f"filter.pointer.{step}", f"sh pointer.sh {step}")
    return repo


@pytest.mark.parametrize("subfolder", ["", "app"])
def test_a_patch_applies_whatever_git_does_to_a_file(start, repo, subfolder):
    cases = {
        "filter=rot13": (b"one\n", b"two\n"),
        "filter=pointer -text": (b"\0\1", b"\0\2"),
        "working-tree-encoding=UTF-16LE": ("one\n".encode("utf-16-le"), "two\n".encode("utf-16-le")),
        "text eol=crlf": (b"one\r\n", b"one\r\ntwo\r\n"),
        "text=auto": (b"one\n", b"two\n"),
        "text eol=crlf -diff": (b"\0one\r\n", b"\0two\r\n"),
        "export-ignore": (b"one\n", b"two\n"),
        "export-subst": (b"$Format:%H$\n", b"$Format:%H$\ntwo\n"),
    }
    (folder := repo / subfolder).mkdir(exist_ok=True)
    rules = "".join(f"*.{number} {attributes}\n" for number, attributes in enumerate(cases))
    (repo / ".gitattributes").write_text(f"{rules}*.c ident\n")
    work = ["echo two >> main.c", "ln -s main.c link.0", "rm was-link.0", "echo plain > was-link.0"]
    for number, (old, new) in enumerate(cases.values()):
        for name in ("é changed", "deleted"):
            (folder / f"{name}.{number}").write_bytes(old)
        escaped = "".join(f"\\{byte:03o}" for byte in new)
        work += [f"printf '{escaped}' | tee 'é changed.{number}' > added.{number}", f"rm deleted.{number}"]
    (folder / "main.c").write_text("$Id$\n")
    (folder / "was-link.0").symlink_to("main.c")
    git(repo, "add", ".")
    git(repo, "commit", "-m", "Start")
    (folder / "main.c").unlink()
    git(folder, "checkout", "main.c")
    objects = git(repo, "count-objects")

    run_and_apply(start, folder, "; ".join([*work, "chmod +x added.0"]))
    for number, (_, new) in enumerate(cases.values()):
        assert [(folder / f"{name}.{number}").read_bytes() for name in ("é changed", "added")] == [new, new]
    assert not list(folder.glob("deleted.*"))
    assert (folder / "main.c").read_text().endswith(" $\ntwo\n")
    assert (os.readlink(folder / "link.0"), (folder / "was-link.0").read_text()) == ("main.c", "plain\n")
    assert os.access(folder / "added.0", os.X_OK)
    assert git(repo, "count-objects") == objects


def test_a_patch_applies_where_git_converts_all_line_endings(start, repo):
    git(repo, "config", "core.autocrlf", "true")
    (repo / "a.txt").write_bytes(b"one\r\n")
    (repo / "gone.txt").write_bytes(b"one\r\n")
    run_and_apply(start, repo, r"printf 'two\r\n' >> a.txt; rm gone.txt")
    assert ((repo / "a.txt").read_bytes(), (repo / "gone.txt").exists()) == (b"one\r\ntwo\r\n", False)


@pytest.mark.parametrize("sent", [("--file", "faq.md"), ()])
def test_a_patch_for_single_files_applies_in_a_repositorys_subfolder(start, repo, sent):
    (folder := repo / "site").mkdir()
    if sent:
        (folder / "faq.md").write_text("14 days\n")
    run_and_apply(start, folder, "echo 30 days > faq.md", sent)
    assert (folder / "faq.md").read_text() == "30 days\n"


def test_a_follow_ups_patch_for_single_files_applies_in_a_subfolder(start, repo):
    (folder := repo / "site").mkdir()
    (folder / "faq.md").write_text("14 days\n")
    run_and_apply(start, folder, "echo 30 days > faq.md", earlier={"files": {"faq.md": "14 days\n"}})
    assert (folder / "faq.md").read_text() == "30 days\n"


@pytest.mark.parametrize("is_follow_up", [False, True])
def test_a_patch_for_a_git_url_applies_from_a_subfolder(start, remote, is_follow_up):  # noqa: F811
    url, clone = f"{remote[0]}/repo", remote[1]
    (folder := clone / "site").mkdir()
    earlier = {"workspace": {"git": url}} if is_follow_up else None
    run_and_apply(start, folder, "echo three > app.txt", ("--repo", url), earlier)
    assert (clone / "app.txt").read_text() == "three\n"


def test_a_patch_is_saved_for_a_request_whose_workspace_is_null(start, repo):
    (repo / "request.json").write_text('{"workspace": null}')
    run_and_apply(start, repo, "echo one > a.txt", ("--request", "request.json"))
    assert (repo / "a.txt").read_text() == "one\n"
