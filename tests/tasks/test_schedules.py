import json
from datetime import datetime

import pytest

from broker.tasks import schedules
from broker.util import clock
from tests.support import eventually, items, sql

EVENING = {"cron": "0 18 * * *", "principal": "app", "task": {"input": "Report."}}
# It is looked at after the other, so once it has ticked, the other has had its turn.
WITNESS = {"witness": EVENING | {"cron": "* * * * *", "principal": "other"}}


@pytest.fixture
def restart(monkeypatch):
    def travel(moment):
        monkeypatch.setattr(clock, "now_ms", lambda: clock.to_ms(datetime.fromisoformat(f"2027-03-{moment}:00Z")))

    def restart(broker, moment, **edited):
        """Returns the number of tasks that the schedule has made."""
        broker.stop()
        travel(moment)
        config = json.loads(broker.config_path.read_text())
        broker.config_path.write_text(json.dumps(config | {"schedules": edited | WITNESS}))
        broker.start()
        eventually(lambda: moment in (items(broker.client("admin"), "/v1/schedules")[-1]["last_at"] or ""))
        return len(items(broker.client("app"), "/v1/tasks"))

    monkeypatch.setattr(schedules, "INTERVAL_S", 0.02)
    travel("01T08:00")
    return restart


@pytest.fixture
def broker(restart, start):
    broker = start(schedules={"report": EVENING} | WITNESS)
    eventually(lambda: len(sql(broker, "SELECT * FROM schedule_ticks")) == 2)
    return broker


@pytest.mark.parametrize("edit", [{"cron": "0 9 * * *"}, {"timezone": "Asia/Tokyo"}])
def test_an_edited_schedule_waits_for_its_next_tick(broker, restart, edit):
    assert restart(broker, "01T12:00", report=EVENING | edit) == 0
    assert restart(broker, "02T09:30", report=EVENING | edit) == 1


def test_a_schedule_that_was_taken_out_does_not_make_up_for_that_time(broker, restart):
    restart(broker, "01T12:00")
    assert restart(broker, "05T12:00", report=EVENING) == 0


def test_a_missed_tick_is_made_up_for_after_an_upgrade_or_an_edit_to_the_task(broker, restart):
    sql(broker, "UPDATE schedule_ticks SET timing = NULL")
    assert restart(broker, "01T19:00", report=EVENING) == 1
    assert restart(broker, "02T19:00", report=EVENING | {"task": {"input": "Report briefly."}}) == 2
