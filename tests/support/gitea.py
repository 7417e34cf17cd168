"""A real Gitea, with the broker's account, two maintainers and a stranger."""

import base64
import subprocess

import httpx2

from broker.util.ids import new_id
from tests.support.servers import Server, find

PEOPLE = ("owner", "bot", "ana", "ben", "stranger")
HOOK_SECRET = "made-up-webhook-secret-1"
SETTINGS = """\
RUN_MODE = prod
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
LFS_START_SERVER = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
[webhook]
ALLOWED_HOST_LIST = loopback
[cron.update_checker]
ENABLED = false
[log]
LEVEL = warn
"""


class Gitea(Server):
    program = "gitea"

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def prepare(self):
        (self.folder / "app.ini").write_text(SETTINGS.format(folder=self.folder, port=self.port))
        self._command("migrate")
        self.tokens = {}
        for name in PEOPLE:
            account = [f"--username={name}", f"--email={name}@example.com", "--random-password", "--access-token"]
            self.tokens[name] = self._command(
                "admin", "user", "create", "--must-change-password=false", *account
            ).split()[-1]

    def _command(self, *arguments):
        command = [find("gitea"), "-c", self.folder / "app.ini", *arguments]
        made = subprocess.run(command, check=True, capture_output=True, text=True, **self.options).stdout
        return next((line for line in made.splitlines() if "Access token" in line), made)

    def arguments(self):
        return ["-c", self.folder / "app.ini", "web"]

    def probe(self):
        httpx2.get(f"{self.url}/api/healthz", trust_env=False).raise_for_status()

    def call(self, who, method, path, **body):
        headers = {"Authorization": f"token {self.tokens[who]}"}
        reply = httpx2.request(
            method, f"{self.url}/api/v1{path}", json=body or None, headers=headers, trust_env=False, timeout=30
        )
        assert reply.is_success, f"{reply.status_code} {reply.text}"
        return reply.json() if reply.content else None


class Repository:
    """A new one, which the broker's account and both maintainers may write to."""

    def __init__(self, gitea, files):
        self.gitea, name = gitea, new_id("Shop")
        self.name, self.url = f"owner/{name}", f"{gitea.url}/owner/{name}.git"
        gitea.call("owner", "POST", "/user/repos", name=name, private=True, auto_init=True, default_branch="main")
        for person, permission in (("bot", "admin"), ("ana", "write"), ("ben", "write"), ("stranger", "read")):
            self.call("owner", "PUT", f"/collaborators/{person}", permission=permission)
        self.commit("owner", "main", files)

    def call(self, who, method, path, **body):
        return self.gitea.call(who, method, f"/repos/{self.name}{path}", **body)

    def get(self, path):
        return self.call("owner", "GET", path)

    def commit(self, who, branch, files):
        known = {each["path"]: each["sha"] for each in self.get(f"/git/trees/{self.head(branch)}?recursive=1")["tree"]}
        changes = [
            {"path": path, "content": base64.b64encode(text.encode()).decode()}
            | ({"operation": "update", "sha": known[path]} if path in known else {"operation": "create"})
            for path, text in files.items()
        ]
        return self.call(who, "POST", "/contents", branch=branch, files=changes)["commit"]["sha"]

    def head(self, branch):
        return self.get(f"/git/refs/heads/{branch}")[0]["object"]["sha"]

    def read(self, path, ref):
        return base64.b64decode(self.get(f"/contents/{path}?ref={ref}")["content"]).decode()

    def pulls(self):
        return self.get("/pulls?state=all")

    def comments(self, number):
        return [each["body"] for each in self.get(f"/issues/{number}/comments") if each["user"]["login"] == "bot"]

    def send_events_to(self, url):
        events = ["issues", "issue_comment", "issue_label", "pull_request", "pull_request_review", "status"]
        settings = {"url": url, "content_type": "json", "secret": HOOK_SECRET}
        self.call("owner", "POST", "/hooks", type="gitea", active=True, events=events, config=settings)
