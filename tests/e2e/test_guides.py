"""The guides, followed as they are written."""

import json
import os
import re
import sys
import tomllib
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

from ruamel.yaml import YAML

from broker.testing import calls, says
from broker.testing.provider import API_KEY
from broker_adapters.cli.claude_code import ClaudeCode
from tests.support import ROOT, eventually, need
from tests.support.quick_start import quick_start
from tests.support.sign_in import browser, confirm

PROGRAMS = os.getenv("BROKER_TEST_PROGRAMS") or str(Path(sys.executable).parent)
"""The `bin` folder of the installation under test."""


class Reader:
    """Goes through a guide's code blocks in order, in one shell."""

    def __init__(self, guide):
        self.blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / f"docs/guides/{guide}.md").read_text(), re.S | re.M)
        self.printed, self.own_values = "", {}

    def take(self, language):
        found, text = self.blocks.pop(0)
        assert found == language, text
        return text

    def run(self, commands):
        """Variables last from one call to the next. A command may fail, since the guides show refusals too."""
        for theirs, ours in self.own_values.items():
            commands = commands.replace(theirs, ours)
        script = f"exec 2>&1; set -a; [ ! -f ~/variables ] || . ~/variables\n{commands}\ndeclare -px > ~/variables"
        self.printed = self.shell(script)
        return self.printed

    def follow(self, count=1):
        """Runs the next blocks of commands, and compares what they print with what the guide shows."""
        for _ in range(count):
            self.run(self.take("sh"))
            if self.blocks and self.blocks[0][0] == "text":
                self.compare()
            else:
                assert "Error" not in self.printed

    def compare(self):
        """The guides leave out lines and columns, so what they show has to come in the same order, among the rest."""
        printed = iter(words(self.printed))
        for word in words(self.take("text")):
            assert word in printed, self.printed

    def add_to_config(self, text):
        yaml, path = YAML(), self.folder / "config/broker.yaml"
        config = yaml.load(path)
        config.update(yaml.load(text))
        yaml.dump(config, path)

    def add_to_policy(self, text):
        with (self.folder / "policies/policy.csv").open("a") as file:
            file.write(text)

    def wait_for(self, text, command):
        eventually(lambda: text in self.run(command))


def words(text):
    """Without the ids, codes and numbers, which differ from one run to the next."""
    return [word for word in re.findall(r"\w+", text) if not re.search(r"\d|^[A-Z]{4}$", word)]


@contextmanager
def following(guide, folder, provider, *, prepare=lambda reader: None):
    reader = Reader(guide)

    def point_at_the_mock(made):
        reader.folder, path = made, made / "config/broker.yaml"
        config = YAML().load(path)
        config["providers"]["openai"].update(base_url=f"{provider.url}/v1", output_cap_field="max_completion_tokens")
        YAML().dump(config, path)
        prepare(reader)

    provider.vendor, provider.context_tokens = "openai", 1_050_000
    env = {"OPENAI_API_KEY": API_KEY, "PATH": f"{PROGRAMS}:{os.defpath}", "PYTHONPATH": str(folder / "installed")}
    with quick_start(folder, env, edit=point_at_the_mock) as (reader.shell, _):
        reader.own_values["http://127.0.0.1:8080"] = reader.run("echo $BROKER_URL")
        yield reader
    assert reader.blocks == []


def test_the_app_developers_guide(tmp_path, provider):
    triage = {"category": "billing", "urgent": True}

    def model(asked):
        if "faq.md" in asked.prompt:
            edit = calls("edit_file", {"path": "faq.md", "old": "14 days", "new": "30 days"})
            return says("The FAQ now says 30 days.") if asked.step else edit
        return says(json.dumps(triage) if "ticket" in asked.prompt else "Hello!")

    provider.script = model
    with following("app-developer", tmp_path, provider) as reader:
        reader.own_values["hbk_..."] = reader.run("echo $BROKER_KEY")
        reader.follow(3)
        (reader.folder / "triage.py").write_text(reader.take("python"))
        reader.follow()
        assert reader.printed == reader.run("python triage.py")
        del triage["urgent"]
        reader.run("sed s/4417/4418/ triage.py | python")
        reader.compare()
        reader.follow(2)
        assert reader.run("git apply faq.diff; cat faq.md") == "You can return an order within 30 days."
        reader.follow()


def test_the_admins_guide(tmp_path, provider):
    edit = calls("edit_file", {"path": "prices.csv", "old": "basic,10", "new": "basic,12"})
    provider.script = lambda asked: (
        edit if "prices.csv" in asked.prompt and not asked.step else says("The basic plan now costs 12.")
    )
    with following("admin", tmp_path, provider) as reader:
        reader.follow(2)
        reader.own_values["hbk_..."] = re.search(r"hbk_\S+", reader.printed)[0]
        reader.follow(5)
        reader.wait_for("role:lead", "BROKER_KEY=$(broker keys create maria) broker whoami")
        reader.follow()
        reader.own_values["apr_..."] = re.search(r"apr_\w+", reader.printed)[0]
        reader.follow(3)


def test_the_guide_for_finance(tmp_path, provider):
    def ask_the_admin(reader):
        reader.add_to_policy(reader.take("csv"))
        reader.add_to_config(reader.take("yaml"))

    today = datetime.now(UTC)
    next_month = today.replace(day=28) + timedelta(days=4)
    with following("finance", tmp_path, provider, prepare=ask_the_admin) as reader:
        team = "support --executor loop --model fast --key-for helpdesk"
        key = reader.run(f"BROKER_KEY=$(broker keys create admin) broker add-team {team}").split()[-1]
        provider.script = [says("Done.", input_tokens=400_000, output_tokens=0)]
        reader.run(work := f"BROKER_KEY={key} broker run Work.")
        reader.own_values["hbk_..."] = reader.run("broker keys create finance 2>/dev/null")
        reader.own_values["--from 2027-01 --to 2027-02"] = f"--from {today:%Y-%m} --to {next_month:%Y-%m}"
        reader.follow(3)
        reader.run(reader.take("sh"))
        reader.compare()
        reader.run(work)
        reader.compare()
        reader.follow()
        (reader.folder / "invoice.csv").write_text(reader.take("text").replace("2027-01-04", f"{today:%F}"))
        reader.follow(4)
        assert {path.name for path in reader.folder.glob("*.xlsx")} == {"january.xlsx", "january-rows.xlsx"}


def test_the_guide_for_platform_teams(tmp_path, provider):
    def install(reader):
        """As pip would, which needs a network to build a package."""
        (record := tmp_path / "installed/acme_writer-0.1.0.dist-info").mkdir(parents=True)
        (record.parent / "acme_writer.py").write_text(reader.take("python"))
        [(group, entries)] = tomllib.loads(reader.take("toml"))["project"]["entry-points"].items()
        (record / "METADATA").write_text("Name: acme-writer\n")
        (record / "entry_points.txt").write_text("\n".join([f"[{group}]", *map("=".join, entries.items())]))
        assert reader.take("sh") == "pip install ./acme-writer\n"

    provider.script = [says("Happy to help! What is your order number?")]
    with following("platform", tmp_path, provider, prepare=install) as reader:
        reader.add_to_config(reader.take("yaml"))
        reader.follow(2)
        reader.add_to_policy(reader.take("csv"))
        reader.wait_for("chosen", "broker run --executor replies Hello --dry-run")
        reader.follow()
        reader.add_to_config(reader.take("yaml"))
        reader.wait_for("replies", "broker run --kind reply Hello --dry-run")
        reader.follow(2)


def test_the_guide_for_a_laptop(tmp_path, provider):
    def model(asked):
        if "Push my branch" in asked.prompt:
            return calls("Bash", {"command": "git push --force origin main"})
        return says("It is a small web shop.")

    need(ClaudeCode().problem())
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/claude").symlink_to(ClaudeCode.package.command[0])
    provider.script = model
    with following("laptop", tmp_path, provider, prepare=lambda r: r.add_to_policy(r.take("csv"))) as reader:
        key = reader.run("broker keys create ann 2>/dev/null")
        server = SimpleNamespace(url=reader.own_values["http://127.0.0.1:8080"], key=lambda principal: key)
        assert "pip install --no-deps ." in reader.take("sh")
        reader.run("BROKER_KEY= PATH=~/bin:$PATH CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1")
        reader.run("git init -q; git remote add origin https://git.example/shop")
        reader.run(f"{reader.take('sh').strip()} > ~/login 2>&1 &")
        reader.wait_for("confirm", "cat ~/login")
        confirm(browser(server, "ann"), re.search(r"user_code=(\S+)", reader.printed)[1])
        reader.compare()
        reader.wait_for("Signed in", "cat ~/login")
        reader.compare()
        reader.follow(4)
