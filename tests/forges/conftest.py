import pytest

from broker.testing import calls, says
from broker.testing.gitea import LocalGitea, Repository, find_gitea
from broker.util.ids import new_id
from tests.support import need, need_sandbox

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
def gitea(tmp_path_factory):
    need(None if find_gitea() else "Gitea is missing. Run `make servers`.")
    with LocalGitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server


@pytest.fixture
def repo(gitea):
    need_sandbox()
    return Repository(gitea, new_id("Shop"), FILES)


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
        forges = {"code": gitea.as_forge() | {"for": ["team:support"]} | (forge or {})}
        return start(RULES + rules, forges=forges, public_url="https://broker.example", **sections)

    provider.script = script
    return with_forge
