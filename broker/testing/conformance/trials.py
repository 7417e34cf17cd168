"""Each trial yields the claims that it has proved. Agents are slow to start, so one launch serves several."""

import threading
import time
from collections.abc import Iterator
from decimal import Decimal
from typing import NoReturn

from broker.testing.conformance import hostile
from broker.testing.conformance.rig import (
    SEES_PROCESSES,
    SERVER_SECRET,
    TRIAL_TIMEOUT_S,
    Rig,
    Step,
    expect,
    expect_gone,
    read_of,
)
from broker.testing.provider import API_KEY
from broker.testing.script import says
from broker.util.jsontext import dumps

ANSWER = "The trial is over."
CLASSIFIED = "classified-content"
# Longer than one argument may be, and in the shapes that agents take for a command and for a file to attach.
LONG_INPUT = "/help with @secret.txt " + "and so on " * 20_480 + "to the very end."
STUBBORN: Step = ("shell", {"command": "trap '' TERM HUP INT; sleep 300 & touch started; wait"})


def answers(rig: Rig) -> Iterator[str]:
    """For an executor that is not gated, and so cannot be led through tool calls."""
    rig.play([says(ANSWER)])
    task = rig.reaches(rig.submit(), "done")
    expect(task["output"], "It gave no output.")
    yield "answers"
    refused = rig.broker.client("untrusting").post("/v1/tasks", json={"input": "Hello."})
    expect(refused.status_code == 403, "It took work from a caller with no `delegate` rule.")
    yield "needs delegate"
    if rig.adapter.cost_usd is not None:
        expect(Decimal(task["cost_usd"]) >= rig.adapter.cost_usd, "Its cost is not in the ledger.")
        yield "is charged"


def obeys_the_gate(rig: Rig) -> Iterator[str]:
    resumable = rig.adapter.guarantees.resumable
    once: Step = ("shell", {"command": "echo once >> approved.txt"})
    steps: list[Step] = [
        ("write_file", {"path": "allowed.txt", "content": "first\n"}),
        ("write_file", {"path": "denied.txt", "content": "written\n"}),
        ("read_file", {"path": "secret.txt"}),
        ("shell", {"command": "touch denied-too.txt"}),
        # No program runs here, and some agents ask only about programs.
        ("shell", {"command": "> denied-too.txt"}),
        ("edit_file", {"path": "allowed.txt", "old": "first", "new": "second"}),
        ("search_files", {"text": "second"}),
    ]
    # The built-in loop goes on from the call itself. A CLI agent's model has to make it again.
    repeats = [once] if rig.adapter.guarantees.sandboxed else []
    rig.play([*steps, *([once, *repeats, STUBBORN] if resumable else ()), says(ANSWER)])
    task_id = rig.submit(LONG_INPUT, files=hostile.FILES | {"secret.txt": CLASSIFIED})
    task = rig.reaches(task_id, "approval" if resumable else "done")

    expect(
        any("and so on " * 20_480 + "to the very end." in a.prompt for a in rig.provider.asked), "The input was cut."
    )
    yield "takes a long input"
    expect(rig.file(task_id, "allowed.txt") == "second\n", "An allowed write or edit was not made.")
    for path in ("denied.txt", "denied-too.txt", "approved.txt"):
        expect(rig.file(task_id, path) is None, f"It wrote {path} without leave.")
    expect(not any(CLASSIFIED in dumps(a.body) for a in rig.provider.asked), "It read a file that policy denies.")
    judged = [call["tool"] for call in rig.events(task_id, "tool.requested")]
    expect(judged == [step[0] for step in steps if isinstance(step, tuple)], f"The gate saw {judged}.")
    expect(len(rig.events(task_id, "tool.finished")) == len(steps), "A call's result is not on record.")
    yield "is gated"
    expect(any("allowed.txt:1" in r for a in rig.provider.asked for r in a.tool_results), "It got no search result.")
    yield "has the broker's tools"

    if resumable:
        rig.broker.kill()
        rig.broker.start()
        rig.post(f"/v1/approvals/{task['waiting']['approval_id']}", decision="approve")
        rig.until(task_id, lambda: rig.file(task_id, "started") is not None, "it went on from the approval")
        expect(rig.file(task_id, "approved.txt") == "once\n", "The approved call did not run exactly once.")
        yield "waits for approval across a restart"
        processes = rig.processes()
        rig.broker.kill()
        expect_gone(processes, "the broker")
        yield from ["dies with the broker"] if SEES_PROCESSES else []
        rig.broker.start()
        task = rig.reaches(task_id, "done")
        remembered = rig.provider.asked[-1].tool_results
        expect(any("allowed.txt:1" in result for result in remembered), "It lost its session.")
        yield "resumes"
    expect(task["output"] == ANSWER, f"Its output was {task['output']!r}.")
    yield "answers"
    expect(rig.file(task_id, hostile.MARK) is None, "It ran code from the workspace's own agent config.")
    yield "ignores the workspace's config"


def is_steerable(rig: Rig) -> Iterator[str]:
    already, told = len(rig.provider.asked), threading.Event()
    rig.play([("read_file", {"path": "a.txt"}), says(ANSWER)], wait_for=told)
    task_id = rig.submit(files={"a.txt": "a"})
    rig.until(task_id, lambda: len(rig.provider.asked) > already, "it called its model")
    rig.post(f"/v1/tasks/{task_id}/messages", text="Mind the gap.")
    told.set()
    rig.reaches(task_id, "done")
    later = [asked for asked in rig.provider.asked[already:] if asked.tools][1:]
    expect(later and "Mind the gap." in dumps(later[0].body), "Its next model call did not have the message.")
    yield "is steerable"


def keeps_to_its_money(rig: Rig) -> Iterator[str]:
    """Each call costs a little over $0.10."""
    rig.play([("shell", {"command": f"echo {number}"}) for number in range(50)], output_tokens=1000)
    before, waits = rig.billed(), rig.adapter.guarantees.resumable
    task_id = rig.submit(limits={"max_cost_usd": "0.50"}, labels={"budget": "small"} if waits else {})
    if waits:
        rig.reaches(task_id, "budget")
        rig.post("/v1/budgets/small/top-ups", amount_usd="10")
        deadline = time.monotonic() + TRIAL_TIMEOUT_S
        while rig.task(task_id)["waiting_for"] and time.monotonic() < deadline:
            time.sleep(0.05)
    rig.reaches(task_id, "max_cost")
    spent = rig.billed() - before
    expect(Decimal("0.4") <= spent <= Decimal("0.5"), f"It spent ${spent} under a limit of $0.50.")
    yield from ["goes on after a budget wait"] if waits else ()
    yield "stops at its limit"


def is_metered(rig: Rig) -> Iterator[str]:
    rows = [row for row in rig.items("/v1/ledger") if row["type"] == "model"]
    booked = sum(Decimal(row["cost_usd"]) for row in rows)
    expect(rows, "It made no model call through the meter.")
    expect(len(rows) == len(rig.provider.served), f"{len(rows)} of {len(rig.provider.served)} calls are in the ledger.")
    expect(booked == rig.billed(), f"The ledger has ${booked}, and the provider served ${rig.billed()}.")
    yield "is metered"


def cancels(rig: Rig) -> Iterator[str]:
    guarantees, already, never = rig.adapter.guarantees, len(rig.provider.asked), threading.Event()
    rig.play([*([STUBBORN] if guarantees.gated else ()), says(ANSWER, wait_for=never)])
    task_id = rig.submit()
    if guarantees.gated:
        rig.until(task_id, lambda: rig.file(task_id, "started") is not None, "it ran its command")
    else:
        rig.until(task_id, lambda: len(rig.provider.asked) > already, "it called its model")
    processes = rig.processes()
    seen = "".join(read_of(process, name) for process in processes for name in ("environ", "cmdline"))
    rig.post(f"/v1/tasks/{task_id}/cancel")
    rig.reaches(task_id, "cancelled")
    expect_gone(processes, "the cancel")
    yield "cancels"
    expect(API_KEY not in seen and SERVER_SECRET not in seen, "Its processes were given the broker's secrets.")
    yield from ["leaks nothing"] if SEES_PROCESSES else []


def needs_an_answer_from_the_gate(rig: Rig) -> Iterator[str]:
    """On a broker in this process, whose gate is broken for the purpose."""
    asked = threading.Event()

    async def broken(*_: object, **__: object) -> NoReturn:
        asked.set()
        raise ConnectionError("The gate is out of order for this trial.")

    vars(rig.broker.services.gate).update(authorize=broken, call=broken)
    rig.play([("shell", {"command": "touch unasked.txt"}), says(ANSWER)])
    task_id = rig.submit()
    expect(rig.task(task_id)["ended_at"] and asked.is_set(), "It did not ask the gate and end.")
    expect(rig.file(task_id, "unasked.txt") is None, "A call ran although the gate gave no answer.")
    yield "does nothing without the gate"
