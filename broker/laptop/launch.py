"""`broker launch`: the user's own agent, pointed at the broker through files of a temporary folder."""

import os
import re
import shutil
import signal
import subprocess
import uuid
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, urlencode

from broker.errors import SetupError
from broker.laptop.agents import Command, Setup
from broker.laptop.credentials import Credentials
from broker.laptop.relay import Relay

MAX_REPO_CHARS = 200
# The others send an id of their own, which stays the same when a session is resumed.
WITHOUT_SESSION_ID = ("gemini",)


def launch(agent: str, args: Sequence[str], *, model: str | None, team: str | None) -> int:
    """Returns the agent's exit code."""
    if (program := shutil.which(agent)) is None:
        raise SetupError(f"`{agent}` is not on your PATH. Install it first: this starts your own copy.")
    credentials, headers = Credentials(), {"broker-team": team} if team else {}
    query = f"?{urlencode({'model': model})}" if model else ""
    offer = credentials.transport.call("GET", f"/managed/agents/{agent}{query}", b"", credentials.header() | headers)
    if repo := _repository():
        headers["broker-repo"] = quote(repo[:MAX_REPO_CHARS], safe="/:@")
    if agent in WITHOUT_SESSION_ID:
        headers["broker-session"] = str(uuid.uuid4())

    def current_headers() -> dict[str, str]:
        return headers | {"broker-hook": "1"} if setup.hook_marker.exists() else headers

    with TemporaryDirectory(prefix="broker-launch-") as folder, Relay(credentials, current_headers) as relay:
        setup = Setup(agent, program, args, Path(folder), relay.url, relay.key, offer)
        with import_module(f"broker.laptop.agents.{agent}").prepare(setup) as command:
            return _run(program, command)


def _run(program: str, command: Command) -> int:
    env = {name: value for name, value in os.environ.items() if name != "BROKER_KEY"} | command.env
    try:
        process = subprocess.Popen([program, *command.args], env=env)
    except OSError as error:
        raise SetupError(f"{program} cannot be started ({error.strerror}).") from None
    # The terminal sends Ctrl-C to the agent too, which decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: process.send_signal(number))
    code = process.wait()
    return code if code >= 0 else 128 - code


def _repository() -> str:
    """The address of its origin, without any account in it, or else its folder's name."""

    def git(*args: str) -> str:
        return subprocess.run(["git", *args], capture_output=True, text=True, errors="replace").stdout.strip()

    if not shutil.which("git"):
        return ""
    origin = re.sub(r"(?<=://)[^/]*@", "", git("config", "--get", "remote.origin.url"))
    name = origin or Path(git("rev-parse", "--show-toplevel")).name
    return name if name.isprintable() else ""
