"""The audit log, read onward as a SIEM does."""

from broker.testing import calls, says
from tests.support import items, submit

READERS = "p, siem, admin, policy, allow\np, siem, read, tasks/*, allow\np, editor, admin, policy, allow\n"


def write_then_answer(asked):
    return says("Done.") if asked.step else calls("write_file", {"path": "a.txt", "content": "12345678901234567890"})


def test_reading_onward_gives_each_entry_once_and_in_order(start, provider):
    broker, provider.script = start(READERS), write_then_answer
    siem = broker.client("siem")
    submit(broker)
    first = items(siem, "/v1/audit", after=0, limit=2, principal="app")
    submit(broker)
    second = items(siem, "/v1/audit", after=first[-1]["seq"], limit=2, principal="app")
    assert len(first) == len(second) > 2
    assert first + second == items(siem, "/v1/audit", principal="app")[::-1]


def test_a_period_takes_in_its_start_and_not_its_end(broker):
    submit(broker)
    admin = broker.client("admin")
    [entry] = items(admin, "/v1/audit", action="submit")
    periods = [{"from": entry["at"]}, {"to": entry["at"]}, {"from": "2020-01", "to": "2999-01-01"}, {"from": "2999-01"}]
    assert [len(items(admin, "/v1/audit", action="submit", **period)) for period in periods] == [1, 0, 1, 0]


def test_arguments_are_only_for_those_who_may_read_the_task(start, provider, monkeypatch):
    broker, provider.script = start(READERS), write_then_answer
    submit(broker)

    def facts(reader, **query):
        entries = items(broker.client(reader), "/v1/audit", after=0, principal="app", **query)
        return [entry["facts"] for entry in entries if entry["object"] == "tool/write_file"]

    assert facts("siem") == facts("editor", facts=True) == [None]
    monkeypatch.setattr("broker.services.audit.MAX_FACTS_CHARS", 1)
    assert [seen["args"] for seen in facts("siem", facts=True)] == [
        {"path": "a.txt", "content": "12345678901234567890"}
    ]
