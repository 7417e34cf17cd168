"""A broker for tests of the APIs and their clients."""

import threading

import pytest

from broker.testing import calls, says

RULES = "p, *, submit, kind/held, ask\n"
PLAYBOOK = """\
---
description: Look up an order.
fields:
  order: {type: string, description: Its number}
---
Say where the order is.
"""


@pytest.fixture
def release():
    """Lets a task that was told to hang go on."""
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def open_broker(start, provider, tmp_path, release):
    """Starts a broker with a playbook, whose model does what a word in the input says."""

    def script(asked):
        if "Hang" in asked.prompt:
            return says("Released.", wait_for=release)
        if "Ask" in asked.prompt:
            return (
                says(f"Painted {asked.tool_results[0].splitlines()[1]}.")
                if asked.step
                else calls("ask_user", {"question": "Colour?"})
            )
        if "Write" in asked.prompt and not asked.step:
            return calls("write_file", {"path": "notes/a b.txt", "content": "red"}, text="Let me think. ")
        if "Remember" in asked.prompt and not asked.step:
            return calls("remember", {"text": "It is red.", "reason": "It was asked."})
        return says('{"colour": "red"}' if "JSON" in asked.prompt and "Fields" not in asked.prompt else "It is red.")

    provider.script = script
    (playbooks := tmp_path / "broker0/config/playbooks").mkdir(parents=True)
    (playbooks / "order.md").write_text(PLAYBOOK)
    return lambda rules="", **sections: start(RULES + rules, **sections)
