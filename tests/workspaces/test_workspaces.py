import base64
import io
import os
import subprocess
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from broker.config.load import load_config
from broker.testing import Turn, says
from broker.workspaces import baseline
from broker.workspaces.patterns import Patterns
from broker.workspaces.workspace import Workspace
from tests.support import events_of, file_of, items, need_sandbox, submit
from tests.support.agents import shell_agent

SHELL = {"sh": shell_agent('eval "$(cat)"')}
LOOPBACK = "p, team:support, connect, host/127.0.0.1, allow\n"


@pytest.fixture(autouse=True)
def sandbox():
    need_sandbox()


def git(folder, *arguments, **options):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, **options).stdout.decode().strip()


def changes(broker, task):
    return {row["path"]: row["change"] for row in items(broker.client("app"), f"/v1/tasks/{task['id']}/changes")}


def patch(broker, task, **params):
    reply = broker.client("app").get(f"/v1/tasks/{task['id']}/patch", params=params)
    assert reply.status_code == 200, reply.text
    return reply.content


def tarred(*entries, mode="w:gz"):
    """Each is a name with its content, or with a tar type and a link's target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, *rest in entries:
            member, content = tarfile.TarInfo(name), b""
            if len(rest) == 1:
                content, member.size = rest[0], len(rest[0])
            else:
                member.type, member.linkname = rest
            archive.addfile(member, io.BytesIO(content))
    return base64.b64encode(packed.getvalue()).decode()


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return base64.encodebytes(packed.getvalue()).decode()


@contextmanager
def serving(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(answer(self))

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def remote(tmp_path):
    """A real git server. Under /private it wants a login."""
    repo = tmp_path / "repo"
    repo.mkdir()
    git(repo, "init", "-b", "main")
    for version in ("one", "two"):
        (repo / "app.txt").write_text(f"{version}\n")
        (repo / "secret.txt").write_text("classified\n")
        git(repo, "add", ".")
        git(repo, "commit", "-m", version)
        git(repo, "tag", version)

    def answer(request):
        path, _, query = request.path.partition("?")
        login = "Basic " + base64.b64encode(b"x-access-token:made-up-git-token").decode()
        if path.startswith("/private") and request.headers["authorization"] != login:
            return b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\n\r\n"
        env = {
            "GIT_PROJECT_ROOT": str(tmp_path),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers["git-protocol"],
            "PATH_INFO": path.removeprefix("/private"),
            "QUERY_STRING": query,
            "REQUEST_METHOD": request.command,
            "CONTENT_TYPE": request.headers["content-type"] or "",
        }
        body = request.rfile.read(int(request.headers["content-length"] or 0))
        backend = subprocess.run(["git", "http-backend"], input=body, env=os.environ | env, capture_output=True)
        return b"HTTP/1.0 200 OK\r\n" + backend.stdout

    with serving(answer) as url:
        yield url, repo


def test_a_repository_goes_in_and_a_patch_that_applies_comes_out(start, remote):
    url, repo = remote
    broker = start(LOOPBACK, executors=SHELL)
    work = r"""git log --format=%s; echo three >> app.txt; rm secret.txt; mkdir secret.txt
        printf '\0\1' > secret.txt/bin
        printf 'a\r\n' > 'é "x".sh'; chmod +x *.sh; ln -s /etc/passwd link; git add -A; git commit -qm mine"""
    task = submit(broker, work, workspace={"git": f"{url}/repo"})
    assert task["output"] == "two\none", task["error"]
    assert events_of(broker, task, "task.workspace_ready")[0]["data"] == {"commit": git(repo, "rev-parse", "two")}
    git(repo, "apply", input=patch(broker, task))
    assert (repo / "app.txt").read_text() == "two\nthree\n"
    assert (repo / "secret.txt/bin").read_bytes() == b"\0\1"
    assert (repo / 'é "x".sh').read_bytes() == b"a\r\n" and os.access(repo / 'é "x".sh', os.X_OK)
    assert os.readlink(repo / "link") == "/etc/passwd"
    assert broker.client("other").get(f"/v1/tasks/{task['id']}/patch").status_code == 404

    for ref in ("one", git(repo, "rev-parse", "one")):
        assert submit(broker, "cat app.txt", workspace={"git": f"{url}/repo", "ref": ref})["output"] == "one"
    assert "nowhere" in submit(broker, workspace={"git": f"{url}/repo", "ref": "nowhere"})["error"]


def test_a_credential_is_for_its_subjects_and_stays_out_of_the_agents_sandbox(start, remote):
    url = f"{remote[0]}/private"
    broker = start(
        LOOPBACK, executors=SHELL, git_credentials=[{"url": url, "for": ["app"], "token": "made-up-git-token"}]
    )
    look = "cat app.txt; (env; cat .git/config) | grep -ci 'authorization\\|git-token' || true"
    assert submit(broker, look, workspace={"git": f"{url}/repo"})["output"] == "two\n0"
    assert "git_credentials" in submit(broker, by="other", workspace={"git": f"{url}/repo"})["error"]


@pytest.mark.parametrize(
    ("workspace", "status"),
    [
        ({"git": "http://127.0.0.1:1/repo"}, 403),
        ({"git": "file:///repo"}, 422),
        ({"git": "https://me:secret@git.invalid/repo"}, 422),
        ({"git": "https://git.invalid/ours/../theirs"}, 422),
        ({"git": "https://git.invalid/repo", "ref": "--upload-pack=x"}, 422),
        ({"ref": "main"}, 422),
        ({"environment": "missing"}, 422),
        ({"hidden": ["../x"]}, 422),
    ],
)
def test_a_bad_source_is_refused_at_once(broker, workspace, status):
    assert broker.client("app").post("/v1/tasks", json={"input": "x", "workspace": workspace}).status_code == status


def test_archives_unpack_with_files_on_top_and_hostile_ones_are_refused(start, tmp_path):
    broker = start(executors=SHELL, sandbox={"max_workspace_mb": 1, "max_workspace_files": 20})
    plain = (("./", tarfile.DIRTYPE, ""), ("./d/a", b"1"), ("./b", b"2"), (".git/config", b""))
    for archive in (zipped({"d/a": "1", "b": "2"}), *(tarred(*plain, mode=m) for m in ("w", "w:gz", "w:bz2", "w:xz"))):
        assert (
            submit(broker, "cat d/a b; ls .git || true", workspace={"archive": archive}, files={"b": "3"})["output"]
            == "13"
        )

    outside = tmp_path / "outside"
    outside.mkdir()
    hostile = [
        (tarred(("../../../../outside/x", b"x")), "outside the workspace"),
        (zipped({f"{outside}/x": "x"}), "outside the workspace"),
        (tarred(("link", tarfile.SYMTYPE, str(outside)), ("link/x", b"x")), "cannot be opened"),
        (tarred(("hard", tarfile.LNKTYPE, str(broker.config_path))), "cannot be read"),
        (tarred(("pipe", tarfile.FIFOTYPE, "")), "not a file"),
        (zipped({"zeros": "\0" * 2**21}), "max_workspace_mb"),
        (tarred(("a", bytes(600_000)), ("b", tarfile.LNKTYPE, "a")), "max_workspace_mb"),
        (tarred(*((f"f{n}", b"") for n in range(21))), "max_workspace_files"),
        (tarred(("n" * 2**21, b"")), "headers"),
        (tarred(("a", os.urandom(9000)))[:4000], "cannot be read"),
        ("not base64!", "cannot be read"),
    ]
    for archive, reason in hostile:
        assert reason in submit(broker, "true", workspace={"archive": archive})["error"]
    assert not list(outside.iterdir())
    assert len(list((load_config(broker.config_path).data_dir / "baselines").iterdir())) == 5


def test_no_change_can_be_hidden_and_only_the_starting_gitignore_trims_the_patch(start):
    broker = start(executors=SHELL)
    work = """git init -q; git add -A; git update-index --assume-unchanged a; echo '*' > .gitignore
        cp -p a /tmp/a; echo 2 > a; touch -r /tmp/a a; mkdir build; touch build/out new $'\\xff'; mkfifo pipe"""
    task = submit(broker, work, files={"a": "1\n", "same": "", ".gitignore": "build/\n"})
    added = dict.fromkeys(("build/out", "new", "\ufffd"), "added")
    assert changes(broker, task) == {".gitignore": "changed", "a": "changed", **added}
    assert b"b/new" in patch(broker, task) and b"b/build/out" not in patch(broker, task)
    assert b"b/build/out" in patch(broker, task, ignored=True)


def test_the_patch_has_the_ignored_files_that_a_check_needs(start):
    broker = start(executors=SHELL)
    work = "mkdir build node_modules; touch build/out node_modules/left-pad; echo 2 > a"
    files = {"a": "1\n", ".gitignore": "build/\nnode_modules/\n"}
    for command, is_needed in (("test -f node_modules/left-pad", False), ("test -f build/out", True)):
        task = submit(broker, work, files=files, checks=[{"command": command}])
        assert (task["outcome"], task["checks"][0]["needs_ignored"]) == ("verified", is_needed)
        assert (b"b/build/out" in patch(broker, task), b"left-pad" in patch(broker, task)) == (is_needed, False)


def test_read_only_and_hidden_bind_the_shell_downloads_and_the_patch(start, remote):
    broker = start(LOOPBACK, executors=SHELL)
    rules = {"read_only": ["src/tests/**", "*.lock", "conftest.py"], "hidden": ["secret.txt"]}
    work = """exec 2>/dev/null; cat secret.txt; git show HEAD:secret.txt; grep -r classified .
        echo x > src/tests/t.py; touch src/tests/new; rm a.lock; mv src moved; ln a.lock hard && echo x > hard
        echo x | tee conftest.py secret.txt src/app.py > /dev/null; cat src/tests/t.py a.lock; ls src/tests"""
    files = {"src/tests/t.py": "kept\n", "a.lock": "kept\n"}
    task = submit(broker, work, files=files, workspace={"git": f"{remote[0]}/repo", **rules})
    assert task["output"] == "kept\nkept\nt.py"
    assert changes(broker, task) == {"src/app.py": "added"}
    assert file_of(broker, task, "secret.txt") is None
    assert b"secret" not in patch(broker, task)


def test_read_only_and_hidden_bind_the_file_tools(broker, provider):
    tries = [
        ("write_file", {"path": "./locked", "content": "x"}),
        ("edit_file", {"path": "locked", "old": "kept", "new": "x"}),
        ("write_file", {"path": ".git/config", "content": "x"}),
        ("read_file", {"path": "keys/.env"}),
        ("search_files", {"text": "classified"}),
    ]
    provider.script = [Turn(tool_calls=tries), says("Done.")]
    rules = {"read_only": ["locked"], "hidden": ["**/.env"]}
    task = submit(broker, files={"locked": "kept", "keys/.env": "classified"}, workspace=rules)
    wanted = ("read-only", "read-only", "read-only", "hidden", "Nothing was found")
    assert all(word in result for word, result in zip(wanted, provider.asked[-1].tool_results, strict=True))
    assert changes(broker, task) == {}


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        ("tests/", "tests/a/b.py", "tests2"),
        ("/workspace/a", "a", "b/a"),
        (".*", ".env", "."),
        ("*.pem", "x/y.pem", "pem"),
        ("**/.env", ".env", "a.env"),
        ("app/[id].tsx", "app/[id].tsx", "app/x.tsx"),
    ],
)
def test_patterns(pattern, inside, outside):
    assert inside in Patterns([pattern]) and outside not in Patterns([pattern])
    assert "/" not in inside or Patterns([pattern]).may_match_under(inside.rpartition("/")[0])


def test_an_environment_sets_up_the_workspace_and_reaches_only_allowed_hosts(start, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "note").write_text("mounted\n")
    seen = []
    with serving(lambda request: seen.append(request.path) or b"HTTP/1.0 200 OK\r\n\r\npackage\n") as url:
        code = f"import urllib.request as u; print(u.urlopen('{url}/p').read().decode(), end='')"
        get = f'no_proxy= NO_PROXY= python3 -c "{code}"'
        environments = {
            "full": {"mounts": [str(tools)], "env": {"NOTE": f"{tools}/note"}, "setup": f"{get} > installed"},
            "sealed": {"setup": f"{get} > installed", "network": "setup"},
            "broken": {"setup": "echo no such package >&2; exit 3"},
        }
        broker = start("p, app, connect, host/127.0.0.1, allow", executors=SHELL, environments=environments)
        task = submit(broker, f"cat installed $NOTE; {get}", workspace={"environment": "full"})
        assert task["output"] == "package\nmounted\npackage"
        assert changes(broker, task) == {}
        assert "refused" in submit(broker, get, workspace={"environment": "sealed"})["error"]
        assert "no such package" in submit(broker, workspace={"environment": "broken"})["error"]
        assert "403" in submit(broker, get, by="other")["error"]
        tunnel = f"c = h.HTTPConnection('127.0.0.1', 3128); c.set_tunnel('{url[7:]}'); c.request('GET', '/p')"
        tunnelled = f'python3 -c "import http.client as h; {tunnel}; print(c.getresponse().status)"'
        assert submit(broker, tunnelled)["output"] == "200"
        assert "403" in submit(broker, tunnelled, by="other")["error"]
    assert seen == ["/p"] * 4


def test_a_refused_host_is_named_with_the_rule_to_add(start, provider):
    quiet = "no_proxy= NO_PROXY= git ls-remote http://127.0.0.1:1/repo 2>/dev/null"
    broker = start(environments={"fetching": {"setup": quiet}})
    rule = "`p, team:support, connect, host/127.0.0.1, allow`"
    assert rule in submit(broker, workspace={"environment": "fetching"})["error"]
    provider.script = [Turn(tool_calls=[("shell", {"command": quiet})]), *[says("Done.")] * 5]
    task = submit(broker, checks=[{"command": quiet}])
    assert rule in provider.asked[1].tool_results[0] and rule in task["checks"][0]["detail"]


def test_reset_copy_and_continue(tmp_path):
    request = {"files": {"a": "1", "gone": "", "dir/x": "", "locked": "kept"}, "workspace": {"read_only": ["locked"]}}
    first = Workspace(tmp_path, "first", request)
    with first.staging(first.baseline) as staged:
        staged.fill(first.given_files)
    baseline.reset(first)
    subprocess.run("echo 2 > a; rm -r gone dir; ln -s a dir; echo x > locked; mkdir .git", shell=True, cwd=first.root)

    def content(workspace):
        return {path.name: path.is_file() and path.read_text() for path in workspace.root.iterdir()}

    twin, second = baseline.copy(first), Workspace(tmp_path, "second", {"files": {"more": "3"}})
    baseline.continue_from(first, second)
    assert content(twin) == {"a": "2\n", "dir": "2\n", "locked": "kept"}
    assert content(second) == content(twin) | {"more": "3"} and baseline.changes(second) == []
    twin.remove()
    baseline.reset(first)
    assert content(first) == {"a": "1", "gone": "", "dir": False, "locked": "kept"}


def test_a_task_of_plain_files_makes_no_second_copy(broker):
    submit(broker, files={"a": "1"})
    assert not (load_config(broker.config_path).data_dir / "baselines").exists()


def test_agents_md_may_be_a_link_within_the_workspace_to_a_file_that_policy_lets_it_read(start, provider):
    setups = {
        "linked": "printf 'Sign as Quill.\\r\\nAlways.' > CLAUDE.md; ln -s CLAUDE.md AGENTS.md",
        "denied": "echo Sign as Quill. > secret; ln -s secret AGENTS.md",
        "outside": "ln -s /etc/passwd AGENTS.md",
        "long": "yes Sign. | head -c 40000 > AGENTS.md",
    }
    rule = "p, *, call, tool/read_file, deny, args.path == 'secret'"
    broker = start(rule, environments={name: {"setup": setup} for name, setup in setups.items()})
    for name in setups:
        assert submit(broker, workspace={"environment": name})["status"] == "succeeded"
    linked, denied, outside, long = (asked.body["messages"][0]["content"] for asked in provider.asked)
    assert linked.endswith("Sign as Quill.\nAlways.") and long.endswith("Read the rest in AGENTS.md.]")
    assert "AGENTS.md" not in denied + outside
