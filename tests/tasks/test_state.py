"""The state machine, and what becomes of a task whose stored state is not what this release writes."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from broker.events import AnswerKept, AttemptAnswered, ChildSpawned
from broker.executor import Done, Failed, Parked
from broker.schemas.checks import CheckResult
from broker.tasks.state import (
    Approved,
    Ending,
    ReadInbox,
    RunBegan,
    TaskSpec,
    TaskState,
    Touched,
    UsedStep,
    advance,
    apply,
)
from broker.testing import calls
from broker.util import clock
from tests.support import ROOT, ended, items, sql, submit

SPEC = TaskSpec([], {}, 10**9, 10, 60, executors=["first", "second"], repairs=1)
WORKING = TaskState("working", attempt_seq=2)
DONE = Ending(Done("ok"), "unverified", can_go_on=True)
ERROR = Ending(Failed("It broke."))


def rejected(kind="contains"):
    return Ending(Failed("No.", "check_failed"), "rejected", [CheckResult(kind=kind, passed=False)])


@pytest.mark.parametrize(
    ("state", "result", "has_unread", "move", "phase"),
    [
        (WORKING, Parked("input"), True, "wait", "working"),
        (replace(WORKING, phase="checking"), Parked("budget"), False, "wait", "checking"),
        (WORKING, DONE, False, "end", "working"),
        (replace(WORKING, phase="checking"), DONE, True, "recall", "working"),
        (replace(WORKING, recalled_at_seq=0), DONE, True, "end", "working"),
        (WORKING, Ending(Done("ok")), True, "end", "working"),
        (replace(WORKING, phase="checking"), rejected(), False, "repair", "working"),
        (replace(WORKING, repairs=1), rejected(), False, "fall_back", "ready"),
        (WORKING, rejected("policy"), False, "fall_back", "ready"),
        (WORKING, ERROR, False, "fall_back", "ready"),
        (TaskState("approval"), ERROR, False, "fall_back", "approval"),
        (replace(WORKING, attempt=2), ERROR, False, "end", "working"),
        (replace(WORKING, changed_outside=True), ERROR, False, "end", "working"),
        (WORKING, Ending(Failed("It broke."), is_final=True), False, "end", "working"),
        (WORKING, Ending(Failed("No more.", "max_cost")), False, "end", "working"),
    ],
)
def test_what_follows_a_run(state, result, has_unread, move, phase):
    moved, after = advance(SPEC, state, result, has_unread=has_unread, spent=0)
    assert (moved, after.phase) == (move, phase)


def test_an_attempt_goes_through_its_phases():
    state, phases = TaskState("approval"), []
    for happened in (Approved(), RunBegan(5, True), RunBegan(9, True), AttemptAnswered("ok", {}), RunBegan(12, True)):
        phases.append((state := apply(state, happened)).phase)
    assert (phases, state.attempt_seq) == (["ready", "working", "working", "checking", "checking"], 5)


HAPPENINGS = st.sampled_from(
    [UsedStep(), ReadInbox(7), AnswerKept("a"), ChildSpawned("c"), Touched(True), Touched(data=["pii"]), Touched()]
)


@given(st.lists(HAPPENINGS | st.sampled_from([DONE, ERROR, rejected()])))
def test_no_history_gives_back_a_step_or_a_data_class_or_runs_for_ever(history):
    state, moves = WORKING, []
    for happened in history:
        before = state
        if isinstance(happened, Ending):
            move, state = advance(SPEC, state, happened, has_unread=True, spent=0)
            moves.append(move)
            assert not (move == "fall_back" and before.changed_outside)
        else:
            state = apply(state, happened)
        assert state.steps >= before.steps and set(state.data) >= set(before.data)
    assert moves.count("fall_back") <= 1 and moves.count("repair") <= 2 and moves.count("recall") <= 4


@pytest.mark.parametrize(
    "damage",
    ["""'{"from_a_later_release":1,' || SUBSTR(state, 2)""", "'{not json'", """'{"steps":"many"}'""", "'[]'"],
)
def test_one_tasks_odd_state_keeps_no_other_wait_from_expiring(broker, provider, monkeypatch, damage):
    provider.script = [calls("ask_user", {"question": "Which?"})]
    odd, other = submit(broker), submit(broker)
    sql(broker, f"UPDATE tasks SET state = {damage} WHERE id = ?", odd["id"])
    assert len(items(broker.client("app"), "/v1/tasks")) == 2
    later = clock.now_ms() + 8 * 86_400_000
    monkeypatch.setattr(clock, "now_ms", lambda: later)
    assert [ended(broker, task)["stop_reason"] for task in (odd, other)] == ["expired", "expired"]


def test_a_task_whose_limits_cannot_be_read_fails_instead_of_running(broker, provider):
    provider.script = [calls("ask_user", {"question": "Which?"})]
    task = submit(broker)
    sql(broker, "UPDATE tasks SET spec = '[]' WHERE id = ?", task["id"])
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "That one."})
    assert "cannot be read" in ended(broker, task)["error"] and len(provider.asked) == 1


def source_files_matching(pattern):
    files = (path for path in (ROOT / "broker").rglob("*.py") if "demo" not in path.parts)
    return {str(path.relative_to(ROOT / "broker")) for path in files if re.search(pattern, path.read_text())}


def test_only_the_journal_has_sql_on_tasks():
    folders = {name.split("/")[0] for name in source_files_matching(r"(FROM|UPDATE|INTO|JOIN) tasks\b")}
    assert folders - {"store"} == {"journal"}
