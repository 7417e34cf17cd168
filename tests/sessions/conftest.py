from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually, items

RULES = """\
p, *, call, tool/shell, deny, args.command.startsWith('rm')
p, *, call, tool/shell, ask, args.command.startsWith('git push')
p, *, call, tool/write_file, deny, args.path.startsWith('secrets/')
p, *, call, tool/client.refund, ask, args.amount > 100
"""


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def pending(broker, count=1):
    return eventually(lambda: len(found := items(broker.client("lead"), "/v1/approvals")) >= count and found)


def decide(broker, approval, decision="approve", **more):
    reply = broker.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": decision, **more})
    assert reply.status_code == 200, reply.text


def judged(broker):
    """The tool calls on record, oldest first."""
    rows = items(broker.client("admin"), "/v1/audit", action="call")
    return [(row["object"], row["effect"]) for row in reversed(rows) if row["object"].startswith("tool/")]
