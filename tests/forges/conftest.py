import pytest

from broker.testing import calls, says
from tests.support import need, need_sandbox
from tests.support.gitea import HOOK_SECRET, Gitea, Repository

FILES = {
    "price.py": "VAT = 1.91\n",
    "notes.txt": "one\n",
    ".gitignore": "build/\n",
    ".gitattributes": "*.bat eol=crlf\n",
}
RULES = """\
p, team:support, connect, host/127.0.0.1, allow
p, team:support, deliver, repo/Owner/*, allow
"""


@pytest.fixture(scope="session")
def gitea():
    need(Gitea.problem())
    with Gitea() as server:
        yield server


@pytest.fixture
def repo(gitea):
    need_sandbox()
    return Repository(gitea, FILES)


@pytest.fixture
def with_forge(start, provider, gitea):
    """Starts a broker whose model runs the last line of its prompt that begins with `$ `."""

    def script(asked):
        last = asked.body["messages"][-1]
        said = [
            each["content"] for each in asked.body["messages"] if each["role"] == "user" and "$ " in each["content"]
        ]
        if last["role"] == "tool" or not said:
            return says("Done. Closes #99, says @stranger.\n```")
        return calls("shell", {"command": said[-1].rpartition("$ ")[2].splitlines()[0]})

    def with_forge(rules="", forge=None, **sections):
        settings = {"type": "gitea", "url": gitea.url, "token": gitea.tokens["bot"], "webhook_secret": HOOK_SECRET}
        forges = {"code": settings | {"for": ["team:support"]} | (forge or {})}
        return start(RULES + rules, forges=forges, public_url="https://broker.example", **sections)

    provider.script = script
    return with_forge
