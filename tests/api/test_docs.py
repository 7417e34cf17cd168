import shutil
from typing import get_args

import pytest

from broker.events import AgentEvent, Event
from broker.schemas.tasks import TaskRequest
from tests.api import tables
from tests.api.clients import run_examples
from tests.support import need


@pytest.mark.parametrize("api", ["rest", "python", "openai", "mcp", "a2a", "cli"])
def test_a_pages_example_runs(broker, tmp_path, api):
    need(api == "rest" and not shutil.which("curl") and "curl is missing.")
    language = "sh" if api in ("rest", "cli") else "python"
    assert "It is red." in run_examples(tables.DOCS / f"{api}.md", language, broker, tmp_path)


def test_the_tables_of_routes_and_commands_are_current():
    for path, text in tables.pages():
        assert path.read_text() == text, "Run `python -m tests.api.tables`."


def test_the_guide_has_every_field_and_event_type():
    guide = (tables.DOCS / "rest.md").read_text()
    types = [kind.type for kind in get_args(Event) if kind is not AgentEvent]
    assert [name for name in (*TaskRequest.model_fields, *types) if f"`{name}`" not in guide] == []
