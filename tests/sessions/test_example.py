import re

from broker.testing import calls, says
from tests.api.clients import run_examples
from tests.sessions.conftest import decide, judged, pending
from tests.support import ROOT, ledger

PAGE = ROOT / "docs" / "sessions.md"


def test_the_openai_agents_sdk_is_gated_with_no_change_to_its_code(start, provider, pool, tmp_path):
    def script(asked):
        amount = int(re.search(r"Refund (\d+)", asked.prompt)[1])
        return says("Refunded.") if asked.step else calls("refund", {"order": "A-7", "amount": amount})

    provider.script = script
    broker = start(re.search(r"```csv\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], api="openai-responses")
    running = pool.submit(run_examples, PAGE, "python", broker, tmp_path)
    decide(broker, *pending(broker))

    *paid, refused = running.result().splitlines()
    assert paid == ["Paid back 20 for A-7.", "Refunded.", "Paid back 500 for A-7.", "Refunded."]
    assert refused.startswith("[Broker] Policy does not allow app to call tool/client.refund")
    assert [effect for _, effect in judged(broker)] == ["allow", "ask", "deny"]
    assert {row["client"] for row in ledger(broker)} == {"openai-agents"}
