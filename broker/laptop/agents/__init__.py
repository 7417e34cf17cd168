"""How each agent is pointed at the broker. A module's `prepare` is a context manager that gives its `Command`."""

import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

HOOK_TIMEOUT_S = 86_400
# OpenCode and Pi load a module in place of running a command.
_ASK = """\
import { writeFileSync } from "node:fs";

async function refusal(call) {
  try {
    const headers = { authorization: `Bearer ${SETUP.key}`, "content-type": "application/json" };
    const reply = await fetch(SETUP.hook, { method: "POST", headers, body: JSON.stringify(call), timeout: false });
    const answer = await reply.json();
    if (answer.allow === true) return null;
    return answer.reason || answer.detail || answer.error.message || "The broker has not allowed this.";
  } catch (error) {
    return `The broker could not be asked, so this call did not run. ${error}`;
  }
}

"""


class Command(NamedTuple):
    """What an agent is started with."""

    args: Sequence[str]
    env: dict[str, str]


@dataclass(frozen=True)
class Setup:
    """What one launch has to work with."""

    agent: str
    program: str
    args: Sequence[str]
    """The user's own."""
    folder: Path
    """Only this user can read it, and it goes when the agent exits."""
    url: str
    key: str
    offer: dict[str, Any]
    """The broker's models for this person and agent."""

    @property
    def hook_marker(self) -> Path:
        """The agent makes this once it has loaded its hooks.

        A flag or a repository's settings can switch hooks off. So until then no request says that there is a hook,
        since policy may rely on that.
        """
        return self.folder / "has-hook"

    @property
    def marker_hook(self) -> dict[str, Any]:
        return {"type": "command", "command": f"touch {shlex.quote(str(self.hook_marker))}"}

    @property
    def hook_url(self) -> str:
        return f"{self.url}/llm/hooks/{self.agent}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"}

    def write(self, name: str, content: Any) -> str:
        (path := self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    def hook_command(self) -> str:
        relay = self.write("relay.json", {"url": self.url, "key": self.key})
        # With -P, a folder called `broker` in the user's project is not taken for this package.
        command = shlex.join([sys.executable, "-E", "-P", "-m", "broker", "hook", self.agent, "--relay", relay])
        return f"{command} || exit 2"

    def write_plugin(self, name: str, code: str, **values: Any) -> str:
        """The code can use `refusal(call)`, `writeFileSync`, and the values as `SETUP`."""
        values |= {"key": self.key, "hook": self.hook_url, "marker": str(self.hook_marker)}
        return self.write(name, f"{_ASK}const SETUP = {json.dumps(values)};\n{code}")
