import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import AsyncMock

import psutil
import pytest

from broker.testing import Turn, calls, says
from tests.support import SUPPORT, ended, events_of, eventually, need, submit

NODE_PROGRAMS = SUPPORT / "node/node_modules/.bin"


def node_program(name):
    need(not (NODE_PROGRAMS / name).exists() and f"{name} is missing. `make test` installs it with npm.")
    return str(NODE_PROGRAMS / name)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "crm.log").touch()
    return tmp_path / "crm.log"


@pytest.fixture
def crm(log):
    def crm(more_tools=0, **settings):
        command = [sys.executable, str(SUPPORT / "crm_server.py"), str(log), str(more_tools)]
        return {"crm": {"command": command, "reads": ["lookup", "meet", "status"], **settings}}

    return crm


@pytest.fixture
def site(tmp_path):
    """Serves one page, and records the paths asked for."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text(
        "<script>document.write('Visit ' + (localStorage.n = +(localStorage.n || 0) + 1))</script>"
    )
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def results(broker, task):
    return [event["data"]["result"] for event in events_of(broker, task, "tool.finished")]


def test_reads_run_together_changes_in_order_and_policy_sees_defaults(start_each, provider, crm, log):
    refunds = [("crm__refund", args) for args in ({"amount": 1}, {"amount": 2}, {}, {"amount": "lots"})]
    provider.script = [Turn(tool_calls=[("crm__meet", {}), ("crm__meet", {}), *refunds]), says("ok")]
    submit(start_each("p, *, call, tool/crm.refund, deny, args.amount > 100", connectors=crm()))
    assert log.read_text().splitlines() == ["met", "met", "refund 1", "refund 2"]
    assert "Policy does not allow" in provider.asked[1].tool_results[4]
    assert "wrong at $.amount" in provider.asked[1].tool_results[5]


def test_a_connector_stays_warm_and_is_restarted_when_it_dies(start, provider, crm, log):
    broker = start(connectors=crm(timeout_s=20))

    def use(tool, **args):
        provider.script = [calls(tool, args), says("ok")]
        return results(broker, submit(broker))[0]

    pid = use("crm.lookup", customer="a")["structured"]["pid"]
    assert use("crm.lookup", customer="b")["structured"] == {"customer": "b", "pid": pid}
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    assert use("crm.refund", amount=1)["text"] == "refunded"
    assert "outcome is unknown" in use("crm.die")["text"]
    assert log.read_text().splitlines() == ["refund 1", "died"]
    assert use("crm.status")["text"] == "pending"


def test_a_timeout_polling_and_data_classes(start, provider, crm):
    rule = "p, *, call, tool/write_file, deny, \"'customer' in task.data\""
    broker = start(rule, connectors=crm(timeout_s=1, polling=["status"], data=["customer"]))
    write = calls("write_file", {"path": "a", "content": ""})
    provider.script = [write, *[calls("crm.status", {})] * 6, calls("crm.hang", {}), write, says("ok")]
    task = submit(broker)
    texts = [result["text"] for result in results(broker, task)]
    assert (task["output"], texts[0]) == ("ok", "Wrote a.")
    assert "no answer in time" in texts[-2]
    assert "Policy does not allow" in texts[-1]


def test_a_connector_that_is_down_holds_nothing_up(start):
    assert submit(start(connectors={"crm": {"command": ["no-such-program"]}}))["status"] == "succeeded"


def test_with_500_tools_the_first_request_is_small_and_a_search_finds_the_rest(start_each, provider, crm):
    provider.script = [calls("search_tools", {"query": "region317x"}), calls("crm__report_317", {}), says("ok")]
    submit(start_each(connectors=crm(500)))
    first, second, third = provider.asked
    assert len(json.dumps(first.body)) < 8000
    assert set(second.tools) - set(first.tools) == {"crm__report_317"}
    assert "pending" in third.tool_results[1]


def test_the_official_reference_servers(start, provider, tmp_path):
    (tmp_path / "note.txt").write_text("from disk")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    everything = node_program("mcp-server-everything")
    env = {"PATH": os.environ["PATH"], "PORT": str(port)}
    with subprocess.Popen([everything, "streamableHttp"], env=env, stdout=subprocess.DEVNULL) as http:
        try:
            eventually(lambda: psutil.Process(http.pid).net_connections())
            connectors = {
                "files": {"command": [node_program("mcp-server-filesystem"), str(tmp_path)]},
                "local": {"command": [everything]},
                "remote": {"url": f"http://127.0.0.1:{port}/mcp"},
            }
            provider.script = [
                calls("files.read_text_file", {"path": str(tmp_path / "note.txt")}),
                calls("remote.get-sum", {"a": 2, "b": 3}),
                calls("local.get-tiny-image", {}),
                says("ok"),
            ]
            broker = start(connectors=connectors)
            read, added, drawn = results(broker, submit(broker))
        finally:
            http.kill()
    assert (read["text"], "5" in added["text"], drawn["artifacts"][0][-4:]) == ("from disk", True, ".png")


def test_fetch_obeys_connect(start, provider, site):
    url, asked = site
    provider.script = [calls("fetch", {"url": url}), says("ok")]
    broker = start("p, other, connect, host/*, allow\np, app, connect, host/127.0.0.1, allow")
    assert results(broker, submit(broker, by="other"))[0]["is_error"]
    assert asked == []
    assert "localStorage" in results(broker, submit(broker))[0]["text"]


def test_a_real_browser_gets_a_fresh_profile_obeys_connect_and_keeps_screenshots(start, provider, site):
    need(not shutil.which("chromium") and "Install chromium.")
    url, asked = site
    options = ["--headless", "--isolated", "--executable-path", shutil.which("chromium"), "--proxy-server", "{proxy}"]
    options += ["--no-sandbox"] if os.geteuid() == 0 else []
    browser = {
        "command": [node_program("playwright-mcp"), *options],
        "per_task": True,
        "tools": ["browser_navigate", "browser_snapshot", "browser_take_screenshot"],
    }
    broker = start("p, app, connect, host/127.0.0.1, allow", connectors={"web": browser})
    visit = calls("web.browser_navigate", {"url": url})
    look = calls("web.browser_snapshot", {})

    provider.script = [visit, says("ok")]
    submit(broker, by="other")
    assert asked == []

    provider.script = [visit, visit, look, calls("web.browser_take_screenshot", {}), says("ok")]
    for _ in range(2):
        task = submit(broker)
        *_, seen, shot = results(broker, task)
        assert "Visit 2" in seen["text"]
        assert shot["artifacts"], shot
    picture = broker.client("app").get(f"/v1/tasks/{task['id']}/files/{shot['artifacts'][0]}")
    assert picture.content.startswith(b"\x89PNG")
    assert not [child for child in psutil.Process().children(recursive=True) if "chromium" in child.name()]


PLUGIN = """
from dataclasses import replace
from pydantic import BaseModel
from broker.executor import ToolResult
from broker.plugins import Hook, PythonTool

class Greeting(BaseModel):
    word: str

async def greet(context, args):
    return ToolResult(f"{args.word} {context.principal} of {context.team} in {context.task_id}")

class Censor(Hook):
    async def before(self, context, tool, args):
        if args.get("path") == "boom":
            raise RuntimeError
        return "Not that one." if args.get("path") == "a" else None

    async def after(self, context, tool, args, result):
        return replace(result, text=result.text.replace("Hello", "Hi"))

tool, hook = PythonTool("Greet.", Greeting, greet, "reads"), Censor()
"""


def test_python_tools_and_hooks_load_by_entry_point(start, provider, tmp_path):
    info = tmp_path / "plugin/acme-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[broker.tools]\ngreet = acme:tool\n[broker.hooks]\ncensor = acme:hook\n")
    (info.parent / "acme.py").write_text(PLUGIN)
    reads = (calls("read_file", {"path": path}) for path in ("a", "boom"))
    provider.script = [calls("greet", {"word": "Hello"}), *reads, says("ok")]
    broker = start(own_process=True, env={"PYTHONPATH": str(info.parent)})
    task = submit(broker, files={"a": "secret", "boom": "secret"})
    greeted, refused, broken = (result["text"] for result in results(broker, task))
    assert (greeted, refused) == (f"Hi app of support in {task['id']}", "Not that one.")
    assert "was not run" in broken


def test_a_listing_that_fails_does_not_end_a_call_that_is_under_way(start, provider, crm, monkeypatch):
    broker = start(connectors=crm())
    provider.script = [calls("crm__meet", {}), says("ok")]
    first = submit(broker, wait=0)
    connector = broker.services.gate.catalogue.connectors["crm"]
    eventually(lambda: connector._shared.open_calls)
    monkeypatch.setattr(connector._shared, "tools", AsyncMock(side_effect=TimeoutError))
    closed = AsyncMock()
    with monkeypatch.context() as patch:
        patch.setattr(connector._shared, "close", closed)
        broker.run(connector._list())
    assert not closed.called
    submit(broker)
    assert ended(broker, first)["unresolved_errors"] == []
