"""The docs against the code."""

import re
from importlib.metadata import entry_points
from typing import get_args

import pytest
from pydantic import BaseModel
from ruamel.yaml import YAML

from broker.config import Config
from broker.policy.context import FIELDS
from broker.policy.load import parse_policy
from broker.policy.rules import ACTIONS
from broker.schemas.tasks import TaskRequest
from broker.tools.catalogue import OWN_TOOLS
from broker.workspaces import stated
from tests.support import ROOT

PAGES = {path: path.read_text() for pattern in ("*.md", "docs/**/*.md", "adapters/*.md") for path in ROOT.glob(pattern)}
EVERYTHING = "\n".join(PAGES.values())


def blocks(language):
    return [
        pytest.param(text, id=path.name)
        for path, page in sorted(PAGES.items())
        for tag, text in re.findall(r"^```(\w*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        if tag == language
    ]


def settings(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield field.alias or name
            yield from settings(field.annotation)
    for part in get_args(annotation):
        yield from settings(part)


def test_every_setting_and_request_field_is_documented():
    adapters = [
        entry.load() for entry in entry_points(group="broker.adapters") if entry.module.startswith("broker_adapters")
    ]
    names = {name for model in (Config, TaskRequest, *adapters) for name in settings(model)}
    assert {name for name in names if not re.search(rf"[`.{{ \"]{name}[`:.,\"]", EVERYTHING)} == set()


def test_the_references_list_every_section_action_condition_field_and_tool():
    config, policy, tools = (PAGES[ROOT / f"docs/{name}.md"] for name in ("config", "policy", "tools"))
    assert [name for name in Config.model_fields if f"`{name}`" not in config] == []
    assert [action for action in ACTIONS if f"`{action}`" not in policy] == []
    fields = [name for group in FIELDS.values() if isinstance(group, dict) for name in group]
    assert [name for name in fields if f"`{name}`" not in policy] == []
    assert [tool.spec.name for tool in OWN_TOOLS if f"`{tool.spec.name}(" not in tools] == []


@pytest.mark.parametrize("text", blocks("yaml"))
def test_config_examples_have_the_right_shape(text):
    document = YAML(typ="safe").load(text)
    if text.startswith(f"# {stated.FILE}"):
        assert stated.Stated.model_validate(document).checks
    elif isinstance(document, dict) and document.keys() & Config.model_fields.keys() and "cases" not in document:
        try:
            Config.model_validate(document)
        except ValueError as error:
            # An example may name a model or a secret that it does not define.
            faults = [
                fault
                for fault in error.errors()
                if "is not defined" not in fault["msg"] and "${" not in str(fault["input"])
            ]
            assert faults == []
    else:
        assert document


@pytest.mark.parametrize(
    "text", [block for block in blocks("") + blocks("csv") if re.search("^p, ", block.values[0], re.MULTILINE)]
)
def test_policy_examples_load(text):
    assert parse_policy({"example.csv": text}).rules


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for path, page in PAGES.items():
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page):
            target = (path.parent / link).resolve() if link else path
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{path.name}: {link}#{anchor}")
    assert broken == []
