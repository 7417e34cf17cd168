"""A CLI agent's requests through the broker stay small, and each begins with the one before it."""

from itertools import pairwise

import pytest

from broker.routing.executors import adapter_class
from broker.testing import calls, says
from broker.testing.tokens import AUTOMATIC_CACHE_STEP
from tests.adapters.test_cli_agents import MODELS, approve_next, start_agent  # noqa: F401
from tests.support import ended, submit


@pytest.mark.parametrize(("adapter", "model"), MODELS.items())
def test_a_wait_for_approval_loses_no_cached_prefix(start_agent, provider, adapter, model):  # noqa: F811
    rule = "p, *, call, tool/shell, ask, args.command == 'touch b'\n"
    broker = start_agent(adapter, rule, name=model, approval_grace_s=0)
    commands, native = ["seq 2000 | tee a", "touch b", "touch b"], adapter_class(adapter)().rehearsal
    provider.counts_tokens = True
    provider.script = lambda asked: (
        calls(*native("shell", {"command": commands.pop(0)}, asked.tools)) if commands else says("Done.")
    )
    task = submit(broker, files={"AGENTS.md": "Sign as Quill."})
    assert task["status"] == "waiting"
    approve_next(broker)
    assert ended(broker, task)["output"] == "Done."

    lost = [earlier.all_input_tokens - later.turn.cache_read_tokens for earlier, later in pairwise(provider.served)]
    # The second is the first call of the new process. Gemini CLI's session file leaves out the model's signatures.
    assert [tokens >= AUTOMATIC_CACHE_STEP for tokens in lost] == [False, adapter == "gemini-cli", False], lost
    has_own_shell = adapter != "opencode"
    assert any(name.endswith("search_files") for name in provider.asked[0].tools) != has_own_shell
