"""A real Gitea on loopback, with the broker's account, two maintainers and a stranger."""

import base64
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx2

from broker.errors import SetupError
from broker.executor import Json

PEOPLE = {"bot": "admin", "ana": "write", "ben": "write", "stranger": "read"}
HOOK_SECRET = "made-up-webhook-secret-1"
START_TIMEOUT_S = 90
SETTINGS = """\
RUN_MODE = prod
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
LFS_START_SERVER = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
[service]
DISABLE_REGISTRATION = true
[webhook]
ALLOWED_HOST_LIST = loopback
[cron.update_checker]
ENABLED = false
[log]
LEVEL = warn
"""


def find_gitea() -> str | None:
    """On the path, or where `make servers` puts it. It does not start without git."""
    if not shutil.which("git"):
        return None
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    return shutil.which("gitea") or shutil.which("gitea", path=cache / "harness-broker/servers/bin")


class LocalGitea:
    """It keeps everything in the folder, and runs for as long as its `with` block."""

    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.tokens = f"http://127.0.0.1:{port}", dict[str, str]()
        folder.mkdir(exist_ok=True)
        (folder / "app.ini").write_text(SETTINGS.format(folder=folder, port=port))
        self._command, self._log = [str(find_gitea()), "-c", str(folder / "app.ini")], folder / "output"
        self._options: Json = {"cwd": folder, "env": {"PATH": os.environ["PATH"], "HOME": str(folder)}}

    def __enter__(self) -> Self:
        self._run("migrate")
        for name in ("owner", *PEOPLE):
            account = [f"--username={name}", f"--email={name}@example.com", "--must-change-password=false"]
            said = self._run("admin", "user", "create", *account, "--random-password", "--access-token")
            self.tokens[name] = next(line for line in said.splitlines() if "Access token" in line).split()[-1]
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self._process = subprocess.Popen([*self._command, "web"], stdout=log, stderr=log, **self._options)
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.HTTPError):
                httpx2.get(f"{self.url}/api/healthz", trust_env=False).raise_for_status()
                return
            time.sleep(0.1)
        self.stop()
        raise SetupError(f"Gitea did not start: {self._log.read_text()[-2000:]}")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def as_forge(self) -> Json:
        """For the config's `forges`, which also needs `for`."""
        return {"type": "gitea", "url": self.url, "token": self.tokens["bot"], "webhook_secret": HOOK_SECRET}

    def call(self, who: str, method: str, path: str, **body: Any) -> Any:
        url, headers = f"{self.url}/api/v1{path}", {"Authorization": f"token {self.tokens[who]}"}
        reply = httpx2.request(method, url, json=body or None, headers=headers, trust_env=False, timeout=30)
        if not reply.is_success:
            raise SetupError(f"Gitea answered {method} {path} with {reply.status_code}: {reply.text}")
        return reply.json() if reply.content else None

    def _run(self, *arguments: str) -> str:
        return str(subprocess.check_output([*self._command, *arguments], text=True, **self._options))


class Repository:
    """A new private one, with these files on `main`."""

    def __init__(self, gitea: LocalGitea, name: str, files: Mapping[str, str]) -> None:
        self.gitea, self.name, self.url = gitea, f"owner/{name}", f"{gitea.url}/owner/{name}.git"
        gitea.call("owner", "POST", "/user/repos", name=name, private=True, auto_init=True, default_branch="main")
        for person, permission in PEOPLE.items():
            self.call("owner", "PUT", f"/collaborators/{person}", permission=permission)
        self.commit("owner", "main", files)

    def call(self, who: str, method: str, path: str, **body: Any) -> Any:
        return self.gitea.call(who, method, f"/repos/{self.name}{path}", **body)

    def get(self, path: str) -> Any:
        return self.call("owner", "GET", path)

    def commit(self, who: str, branch: str, files: Mapping[str, str]) -> str:
        known = {each["path"]: each["sha"] for each in self.get(f"/git/trees/{self.head(branch)}?recursive=1")["tree"]}
        changes = [
            {"path": path, "content": base64.b64encode(text.encode()).decode()}
            | ({"operation": "update", "sha": known[path]} if path in known else {"operation": "create"})
            for path, text in files.items()
        ]
        return str(self.call(who, "POST", "/contents", branch=branch, files=changes)["commit"]["sha"])

    def head(self, branch: str) -> str:
        return str(self.get(f"/git/refs/heads/{branch}")[0]["object"]["sha"])

    def read(self, path: str, ref: str) -> str:
        return base64.b64decode(self.get(f"/contents/{path}?ref={ref}")["content"]).decode()

    def pulls(self) -> Any:
        return self.get("/pulls?state=all")

    def comments(self, number: int) -> list[str]:
        """The broker's."""
        return [each["body"] for each in self.get(f"/issues/{number}/comments") if each["user"]["login"] == "bot"]

    def send_events_to(self, url: str) -> None:
        events = ["issues", "issue_comment", "issue_label", "pull_request", "pull_request_review", "status"]
        settings = {"url": url, "content_type": "json", "secret": HOOK_SECRET}
        self.call("owner", "POST", "/hooks", type="gitea", active=True, events=events, config=settings)
