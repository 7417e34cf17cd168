"""A site with a sign-in form, a model that does what a test tells it to, and a person without a browser."""

import json
import queue
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import psutil

from broker.screen.desktop import PACKAGES
from broker.testing import Turn, says
from tests.console.test_console import browser, token
from tests.support import events_of, eventually, need, need_sandbox

RULES = """\
p, team:support, connect, host/127.0.0.1, allow
p, team:support, read, tasks/support, allow
p, team:support, watch, screen/support, allow
p, team:support, control, screen/support, allow, task.principal == caller.name
"""
PASSWORD, COOKIE = "Tr0ub4dor &ü€3", "session=c00k1e-0f-ada"
# Where things are on the screen, below the browser's own bars.
NAME_FIELD, PASSWORD_FIELD = {"x": 300, "y": 200}, {"x": 300, "y": 340}
FORM = """<title>Sign in</title><style>body {margin: 0}
input {display: block; width: 100%; height: 170px; font-size: 60px}
</style><form method=post><input name=name placeholder=Name><input name=password type=password placeholder=Password>
<input type=submit value="Sign in" style="background: navy; color: white"></form>"""
LONG = """<title>Top</title><body style="height: 9000px; user-select: none" onscroll="document.title = 'Scrolled'"
ondblclick="document.title = 'Twice'" onmousedown="from = event.x"
onmouseup="if (event.x > from) document.title = 'Dragged ' + (event.x - from)">Long"""


def need_screen():
    need_sandbox()
    missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
    need(missing and f"This needs `apt install {' '.join(missing)}`.")


def screen_processes(broker):
    """Those that the broker has started for screens."""
    started = psutil.Process(broker.process.pid if broker.process else None).children(recursive=True)
    sandboxes = [each for each in started if "/run/screen/desktop.py" in _command(each)]
    return {*sandboxes, *(child for each in sandboxes for child in each.children(recursive=True))}


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def files_with(folder, text):
    forms = text.encode(), json.dumps(text)[1:-1].encode()
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if any(form in path.read_bytes() for form in forms)]


def changes(broker, task):
    return [(event["data"]["change"], event["data"].get("by")) for event in events_of(broker, task, "task.screen")]


class Site(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Pages)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url, self.sign_ins = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/", []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Cookie"] == COOKIE
        self._send(200, LONG if self.path == "/long" else "<title>Orders</title><h1>3 orders" if is_known else FORM)

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.server.sign_ins.append((form.get("name", [""])[0], form.get("password", [""])[0]))
        self._send(303, "", {"Location": "/", "Set-Cookie": f"{COOKIE}; HttpOnly"})

    def _send(self, status, page, headers=()):
        self.send_response(status)
        for name, value in {"Content-Type": "text/html; charset=utf-8", **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(page.encode())

    def log_message(self, *_):
        pass


class Puppet:
    """A model whose next reply the test gives."""

    def __init__(self):
        self._asked, self._turns, self._is_asked = queue.Queue(), queue.Queue(), False

    def __call__(self, asked):
        self._asked.put(asked)
        return self._turns.get()

    def asked(self):
        if not self._is_asked:
            self.last, self._is_asked = self._asked.get(timeout=90), True
        return self.last

    @property
    def is_silent(self):
        return not self._is_asked and self._asked.empty()

    def reply(self, turn):
        self.asked()
        self._is_asked = False
        self._turns.put(turn)

    def begin(self, tool, **args):
        name = next((name for name in self.asked().tools if name.endswith(tool)), tool)
        self.reply(Turn(tool_calls=[(name, args)]))

    def result(self):
        return self.asked().tool_results[-1]

    def call(self, tool, **args):
        self.begin(tool, **args)
        return self.result()

    def sees(self, title, result=""):
        """A page can take longer than a tool waits for it."""
        for _ in range(3):
            if f"Window: {title}" in result:
                return result
            result = self.call("screen_look", wait_s=1)
        raise AssertionError(result)

    def signs_in(self, site):
        self.sees("Sign in", self.call("screen_open", url=site.url))
        self.call("screen_click", **NAME_FIELD)
        self.sees("Orders", self.call("screen_type", text="agent\tknown\n"))

    def let_go(self):
        for _ in range(5):
            self._turns.put(says("Done."))


class Person:
    def __init__(self, broker, task, principal="app"):
        self.client, self.path = browser(broker, principal), f"/tasks/{task['id']}/screen"
        self._csrf = token(self.client)

    def post(self, action, **fields):
        return self.client.post(f"{self.path}/{action}", data={"csrf": self._csrf, **fields})

    def send(self, *events):
        return self.post("input", input=json.dumps({"events": events}))

    def frame(self):
        return self.client.get(f"{self.path}/frame")

    def reads(self, text):
        return eventually(lambda: text in self.client.get(self.path).text)

    def signs_in(self):
        click = [{"do": how, **NAME_FIELD} for how in ("down", "up")]
        keys = [{"do": "type", "text": "ada"}, {"do": "press", "key": "Tab"}, {"do": "type", "text": PASSWORD}]
        assert self.send(*click, *keys, {"do": "press", "key": "Enter"}).status_code == 204
