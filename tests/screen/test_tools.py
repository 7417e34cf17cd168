"""An agent at a real display, with real Chromium."""

import json
import re
import sys

import psutil
import pytest

from broker.config.screen import ScreenConfig
from broker.ops.doctor import findings
from broker.routing.executors import adapter_class
from broker.tasks import channel
from broker.testing import calls, says
from broker.tools.screen import NAMES
from tests.adapters.test_cli_agents import MODELS
from tests.screen.support import (
    COOKIE,
    NAME_FIELD,
    PASSWORD,
    Person,
    changes,
    files_with,
    screen_processes,
)
from tests.support import PRICE, ended, events_of, eventually, items, need, refresh, sql, submit
from tests.support.podman import podman

SERVER = """\
import http.server
class Pages(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        print(self.headers, file=open("heard.txt", "a"))
        page = open("index.html", "rb").read()
        self.send_response(200)
        self.send_header("Connection", "keep-alive")
        self.send_header("Content-Length", len(page))
        self.end_headers()
        self.wfile.write(page)
print("Ready", flush=True)
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Pages).serve_forever()
"""
APP = {"server.py": SERVER, "index.html": "<!doctype html><title>First draft</title>"}
# All that a process could find of a screen, if it shared anything with one.
SEARCH = """\
ls -d /tmp/.X11-unix /tmp/Xvfb* /run/screen ~/browser 2>/dev/null
grep -a X11 /proc/net/unix
cat /proc/*/comm | grep -i 'chromium\\|xvfb'
DISPLAY=:0 xdotool getmouselocation 2>/dev/null
(: </dev/tcp/127.0.0.1/1080) 2>/dev/null && echo proxy
echo searched
"""


def approve(broker):
    [approval] = eventually(lambda: items(broker.client("lead"), "/v1/approvals"))
    assert broker.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"}).is_success


def are_gone(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


def test_an_agent_looks_clicks_types_and_scrolls_under_policy(start_screen, agent, site):
    rules = "p, *, call, tool/screen_type, deny, args.text.contains('DROP')\n"
    broker = start_screen(rules, screen={"programs": {"clock": ["xclock"], "lost": ["no-such-program"]}})
    task = submit(broker, wait=0)
    assert set(NAMES) == {name for name in agent.asked().tools if name.startswith("screen_")}
    assert not screen_processes(broker)

    agent.sees("Sign in", agent.call("screen_open", url=site.url))
    assert "data:image/jpeg;base64,/9j/" in json.dumps(agent.asked().body)
    agent.call("screen_click", **NAME_FIELD)
    agent.call("screen_type", text="wrong")
    agent.call("screen_key", keys=["ctrl+a", "Backspace", "1", "+"])
    assert "Policy does not allow" in agent.call("screen_type", text="DROP")
    name = "--help Ärger Съешь же ещё этих мягких французских булок 東京"
    agent.sees("Orders", agent.call("screen_type", text=f"{name}\t{PASSWORD}\n"))
    assert site.sign_ins == [(f"1+{name}", PASSWORD)]

    agent.sees("Top", agent.call("screen_open", url=site.url + "long"))
    agent.sees("Scrolled", agent.call("screen_scroll", x=600, y=400))
    agent.sees("Twice", agent.call("screen_click", x=600, y=400, clicks=2))
    agent.sees("Dragged 200", agent.call("screen_click", x=300, y=500, drag_to=[500, 500]))
    assert "connect, host/shop.example, allow" in agent.call("screen_open", url="http://shop.example/")
    # It takes no keys, so it never becomes the active window.
    assert "Picture:" in agent.call("screen_open", program="clock")
    assert "xclock" in {each.name() for each in screen_processes(broker)}

    assert "is off the screen, which is 1280 by 800" in agent.call("screen_click", x=1280, y=0)
    assert "There is no key 'Enterr'" in agent.call("screen_key", keys=["Enterr"])
    # This is the code of a spare key, which still holds a letter of the password.
    assert "There is no key 'shift+93'" in agent.call("screen_key", keys=["shift+93"])
    assert "http:// or https://" in agent.call("screen_open", url="file:///etc/passwd")
    assert "Did you mean 'clock'" in agent.call("screen_open", program="clok")
    assert "no-such-program is not in the screen's sandbox" in agent.call("screen_open", program="lost")

    running = screen_processes(broker)
    agent.reply(says("Done."))
    assert ended(broker, task)["status"] == "succeeded" and running and are_gone(running)
    connections = sql(broker, "SELECT DISTINCT object, effect FROM audit WHERE action = 'connect' ORDER BY object")
    assert [tuple(row.values()) for row in connections] == [("host/127.0.0.1", "allow"), ("host/shop.example", "deny")]
    [picture] = events_of(broker, task, "tool.finished")[0]["data"]["result"]["artifacts"]
    assert broker.client("app").get(f"/v1/tasks/{task['id']}/files/{picture}").content.startswith(b"\xff\xd8")
    console, path = Person(broker, task).client, f"/tasks/{task['id']}"
    assert 'class="shot"' in console.get(path).text and 'class="shot"' not in console.get(f"{path}/workspace").text
    eventually(lambda: not broker.services.gate.catalogue.screens._kept)


def test_a_server_is_previewed_and_nothing_of_the_agents_reaches_the_screen(start_screen, agent, site, tmp_path):
    broker = start_screen("p, *, call, tool/shell, deny, args.command.contains('sudo')\n")
    task = submit(broker, wait=0, files=APP | {"search.sh": SEARCH})
    agent.signs_in(site)
    # The site listens at this port of the broker's machine.
    assert "Nothing listens at localhost" in agent.call("screen_open", url=f"http://localhost:{site.server_port}/")
    assert "Policy does not allow" in agent.call("screen_serve", command="sudo serve", port=8000)
    failed = agent.call("screen_serve", command="echo Broken; exit 3", port=8000)
    assert "Broken\n[exit code 3]" in failed and "did not listen" in failed

    served = agent.call("screen_serve", command="bash search.sh; python3 server.py", port=8000)
    assert "data>\nsearched\n" in served and "http://localhost:8000/" in served
    assert "data>\nsearched\n" in agent.call("shell", command="bash search.sh")
    agent.sees("First draft", agent.call("screen_open", url="http://localhost:8000/"))
    agent.call("write_file", path="index.html", content="<!doctype html><title>Second draft</title>")
    agent.sees("Second draft", agent.call("screen_key", keys=["F5"]))
    # The server keeps its connections open, and must not get another site's request on one.
    agent.sees("Orders", agent.call("screen_open", url=site.url))
    heard = agent.call("read_file", path="heard.txt")
    assert "Host: localhost:8000" in heard and "Cookie" not in heard

    # The keyboard is no way to the profile either.
    for address, title in (("file:///home/agent/browser/", "Index of"), ("chrome://settings/", "Settings")):
        agent.call("screen_key", keys=["ctrl+l"])
        shown = agent.call("screen_type", text=f"{address}\n")
        assert f"Window: {address.rstrip('/')}" in shown and title not in shown
    assert "Window: chrome://settings" in agent.call("screen_key", keys=["ctrl+o"])
    agent.reply(says("Done."))
    assert ended(broker, task)["status"] == "succeeded"
    assert files_with(tmp_path, COOKIE.partition("=")[2]) == []
    assert not [each for each in psutil.Process().children(recursive=True) if "server.py" in each.cmdline()]


def test_a_task_no_longer_waits_once_policy_has_stopped_asking(start_screen, agent, monkeypatch):
    monkeypatch.setattr(channel, "RECHECK_S", 0.05)
    rule = "p, *, call, tool/screen_key, ask\n"
    broker = start_screen(rule)
    task = submit(broker, wait=0)
    agent.call("screen_look")
    agent.begin("screen_key", keys=["F5"])
    assert refresh(broker, task)["waiting_for"] == "approval"
    broker.policy_path.write_text(broker.policy_path.read_text().replace(rule, ""))
    assert "Window:" in agent.result()
    assert refresh(broker, task, wait=0)["status"] == "running" and len(events_of(broker, task, "task.waiting")) == 1


def test_it_stays_open_for_an_approval_and_keeps_its_sign_in_across_a_wait(start_screen, agent, site):
    broker = start_screen("p, *, call, tool/screen_key, ask\n", approval_grace_s=0)
    task = submit(broker, wait=0)
    agent.signs_in(site)
    first = screen_processes(broker)
    agent.begin("screen_key", keys=["F5"])
    console = Person(broker, task).client
    assert refresh(broker, task)["waiting_for"] == "approval"
    shown = console.get(f"/tasks/{task['id']}").text
    assert "Waiting for approval" in shown and "data-screen" in shown
    approve(broker)
    assert refresh(broker, task, wait=0)["status"] == "running"
    assert "Window: Orders" in agent.result() and changes(broker, task) == [("opened", None)]

    agent.begin("ask_user", question="Which order?")
    assert refresh(broker, task)["waiting_for"] == "input" and are_gone(first)
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "The last."}).raise_for_status()
    stale = agent.call("screen_click", x=5, y=300)
    assert "Not run" in stale and "has opened again" in stale
    agent.sees("Orders", stale)
    agent.sees("Orders", agent.call("screen_open", url=site.url))
    assert len(site.sign_ins) == 1

    agent.begin("ask_user", question="Anything else?")
    kept = broker.services.gate.catalogue.screens._kept
    assert refresh(broker, task)["waiting_for"] == "input" and list(kept) == [task["id"]]
    broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").raise_for_status()
    eventually(lambda: not kept)


def test_a_killed_broker_leaves_nothing_and_the_task_goes_on_at_a_new_screen(start_screen, agent, site, tmp_path):
    broker = start_screen(own_process=True)
    task = submit(broker, wait=0)
    agent.signs_in(site)
    running = screen_processes(broker)
    broker.kill()
    agent.reply(says("Unheard."))
    eventually(lambda: running and are_gone(running))
    assert not [*tmp_path.rglob("Cookies")]

    broker.start()
    assert re.search("Not run.*\nThe screen is new", agent.call("screen_type", text="yes\n"))
    agent.sees("Sign in", agent.call("screen_open", url=site.url))

    # A display that dies is started again too.
    running = screen_processes(broker)
    next(each for each in running if each.name() == "Xvfb").kill()
    eventually(lambda: "The screen has stopped" in agent.call("screen_look"))
    assert are_gone(running) and "The screen is new" in agent.call("screen_look")
    agent.reply(says("Done."))
    assert ended(broker, task)["status"] == "succeeded"


def start_cli_agent(start_screen, adapter):
    need((profile := adapter_class(adapter)()).problem())
    models = {"fast": {"provider": "scripted", "name": MODELS[adapter], "price": PRICE}}
    executors = {"agent": {"adapter": adapter, "model": "fast"}}
    return start_screen(api=profile.apis[0], models=models, executors=executors), profile


@pytest.mark.parametrize("adapter", [name for name in MODELS if name != "claude-code"])
def test_a_cli_agent_gives_its_model_the_picture(start_screen, agent, adapter):
    broker, profile = start_cli_agent(start_screen, adapter)
    task = submit(broker, wait=0)
    agent.reply(calls(*profile.rehearsal("screen_look", {}, agent.asked().tools)))
    sent = json.dumps(agent.asked().body)
    agent.reply(says("Done."))
    assert ended(broker, task)["status"] == "succeeded"
    assert "The screen is new." in sent and "/9j/" in sent


def test_claude_code_uses_the_screen_and_its_own_shell_waits_for_the_person(start_screen, agent, site):
    broker, profile = start_cli_agent(start_screen, "claude-code")
    task = submit(broker, wait=0, files=APP | {"search.sh": SEARCH})
    agent.sees("Sign in", agent.call("screen_open", url=site.url))
    assert "image/jpeg" in json.dumps(agent.asked().body)

    person = Person(broker, task)
    assert person.post("take").is_redirect
    agent.reply(calls(*profile.rehearsal("shell", {"command": "bash search.sh"}, agent.asked().tools)))
    person.signs_in()
    eventually(lambda: site.sign_ins)
    assert person.post("hand-back").is_redirect
    assert re.search(r"^searched$", agent.result(), re.MULTILINE) and "/tmp/" not in agent.result()
    order = [event["data"].get("change") or event["data"].get("tool") for event in events_of(broker, task)]
    assert order.index("returned") < order.index("shell")

    agent.sees("Orders")
    assert "Ready" in agent.call("screen_serve", command="python3 server.py", port=8000)
    agent.sees("First draft", agent.call("screen_open", url="http://localhost:8000/"))
    agent.reply(says("Done."))
    assert ended(broker, task)["status"] == "succeeded"


def test_it_works_in_a_container(start_screen, agent, site, containers):
    # The image is a bare Debian, which gets this machine's programs.
    broker = start_screen(screen={"mounts": ["/usr", "/etc/fonts", "/etc/alternatives"]}, sandbox=containers)
    task = submit(broker, wait=0, files=APP)
    agent.signs_in(site)
    assert "Ready" in agent.call("screen_serve", command="/run/broker/python/bin/python3 server.py", port=8000)
    agent.sees("First draft", agent.call("screen_open", url="http://localhost:8000/"))
    assert Person(broker, task).frame().content.startswith(b"\xff\xd8")
    agent.reply(says("Done."))
    assert ended(broker, task)["status"] == "succeeded"
    eventually(lambda: not podman("ps", "--quiet"))


def test_limits_and_what_is_offered(start_screen, provider):
    broker = start_screen(screen={"max_per_team": 1, "wait_s": 600})
    asks = calls("screen_ask_person", {"reason": "Sign in."})
    provider.script = lambda asked: says("Done.") if asked.step and "Not now." not in asked.prompt else asks
    first = submit(broker, wait=0, tools={"deny": ["shell"]})
    eventually(lambda: ("wanted", None) in changes(broker, first))
    assert "screen_look" in provider.asked[0].tools and "screen_serve" not in provider.asked[0].tools
    submit(broker)
    assert "screen.max_per_team" in provider.asked[-1].tool_results[0]
    broker.client("app").post(f"/v1/tasks/{first['id']}/messages", json={"text": "Not now."}).raise_for_status()
    eventually(lambda: "Not now." in provider.asked[-1].prompt)
    running = screen_processes(broker)
    assert broker.client("app").post(f"/v1/tasks/{first['id']}/cancel").json()["status"] == "cancelled"
    assert running and are_gone(running)


def test_a_desktop_program_opens_on_a_new_screen_with_its_settings(start_screen, agent):
    submit(start_screen(screen={"programs": {"calculator": ["xcalc"]}}), wait=0)
    # Its title comes from the same file as its buttons.
    agent.sees("Calculator", agent.call("screen_open", program="calculator"))


@pytest.mark.parametrize(("content", "fault"), [(None, "cannot be read"), (b"0\x82\x03", "has no certificate")])
def test_a_ca_file_that_is_of_no_use_is_refused(tmp_path, content, fault):
    if content:
        (tmp_path / "ca.der").write_bytes(content)
    with pytest.raises(ValueError, match=fault):
        ScreenConfig(ca=tmp_path / "ca.der")


def test_a_broker_without_screens_imports_none_of_this(start, provider):
    broker = start(own_process=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    task = submit(broker)
    assert "screen" not in Person(broker, task).client.get(f"/tasks/{task['id']}").text
    assert not [name for name in provider.asked[0].tools if "screen" in name]
    imported = set(re.findall(r"broker[\w.]*screen[\w.]*", broker.log_path.read_text()))
    assert imported == {"broker.config.screen", "broker.console.pages.screen"}


def test_doctor_tries_the_screen_and_says_what_is_missing(start_screen):
    def finding(**screen):
        found = [*findings(start_screen("p, app, call, tool/screen_*, allow\n", screen=screen).config_path)]
        assert not [each for each in found if each.check == "policy" and "screen" in each.detail]
        return next(each[1:] for each in found if each.check == "screen")

    assert finding(programs={"clock": ["xclock"]}) == ("ok", "Chromium, clock opened")
    assert finding(programs={"broken": [sys.base_prefix + "/bin/none"]})[0] == "failed"
