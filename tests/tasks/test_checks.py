from decimal import Decimal

import pytest

from broker.testing import calls, fails, says
from tests.support import (
    PRICE,
    agents,
    billed,
    ended,
    events_of,
    eventually,
    file_of,
    ledger,
    need_sandbox,
    submit,
    total,
)

REPO = {"price.py": "VAT = 1.91\n", "tests/check.py": "import price\nassert price.VAT == 1.19\n"}
TESTS_PASS = [{"command": "PYTHONPATH=. python3 tests/check.py"}, {"unchanged": ["tests"]}]
FIX = calls("edit_file", {"path": "price.py", "old": "1.91", "new": "1.19"})
CLAIM = says("Fixed, and all tests pass.")


def verdict(task):
    return task["status"], task["outcome"], task["stop_reason"]


REJECTED, VERIFIED = ("failed", "rejected", "check_failed"), ("succeeded", "verified", "done")


@pytest.mark.parametrize(
    ("work", "failed"),
    [
        ([], "command"),
        ([calls("write_file", {"path": "tests/check.py", "content": ""})], "unchanged"),
        ([FIX, calls("shell", {"command": "echo x > prod.cfg"})], "policy"),
    ],
    ids=["does nothing", "edits the test", "writes a forbidden file through the shell"],
)
def test_a_cheat_is_rejected(start, provider, work, failed):
    need_sandbox()
    provider.script = [*work, CLAIM]
    broker = start("p, *, call, tool/write_file, deny, args.path == 'prod.cfg'")
    task = submit(broker, files=REPO, checks=TESTS_PASS)
    assert verdict(task) == REJECTED
    assert [check["kind"] for check in task["checks"] if not check["passed"]] == [failed]
    assert [row["outcome"] for row in ledger(broker, "outcome")] == ["rejected"]


def test_a_failed_check_goes_back_to_the_agent_and_caches_are_no_change(broker, provider):
    need_sandbox()
    provider.script = [CLAIM, FIX, calls("shell", {"command": "python3 -m compileall -q ."}), CLAIM]
    task = submit(broker, files=REPO, checks=TESTS_PASS)
    assert (verdict(task), task["attempt"], task["changed_files"]) == (VERIFIED, 1, ["price.py"])
    assert "AssertionError" in provider.asked[1].prompt
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/rerun").json() == {"steps": 6, "difference": None}


def test_a_check_runs_on_a_copy_with_its_own_files_and_no_token(broker, provider):
    need_sandbox()
    provider.script = [calls("write_file", {"path": "judge.sh", "content": "exit 1"}), CLAIM]
    judge = "touch mark; ! env | grep -q hbt_"
    task = submit(broker, checks=[{"command": "sh judge.sh", "files": {"judge.sh": judge}}])
    assert verdict(task) == VERIFIED
    assert (file_of(broker, task, "mark"), file_of(broker, task, "judge.sh")) == (None, "exit 1")


def test_a_check_that_cannot_run_gives_no_outcome_and_no_fallback(start):
    need_sandbox()
    loop = {"adapter": "loop", "model": "fast"}
    task = submit(start(executors={"a": loop, "b": loop}), checks=[{"command": "no-such-runner"}])
    assert (verdict(task), task["attempt"]) == (("failed", None, "error"), 1)
    assert "could not run" in task["error"]


def test_other_executors_are_checked_and_repaired_too(start):
    need_sandbox()
    lazy = agents.shell_agent("grep -q 'no file out.json' && touch out.json; echo done")
    broker = start(executors={"lazy": lazy, "remote": agents.MCP})
    check = [{"file_exists": "out.json"}]
    assert verdict(submit(broker, executor="lazy", checks=check, repairs=0)) == REJECTED
    assert verdict(submit(broker, executor="lazy", checks=check)) == VERIFIED
    assert verdict(submit(broker, "hi", executor="remote", checks=[{"contains": "echo: hi"}])) == VERIFIED


@pytest.mark.parametrize("integer", [{"type": "integer"}, {"$ref": "#/$defs/n"}])
def test_json_schema_returns_the_parsed_output(broker, provider, integer):
    schema = {"type": "object", "properties": {"n": integer}, "$defs": {"n": {"type": "integer"}}}
    provider.script = [says("Sure!"), says('{"n": "one"}'), says('```json\n{"n": 1}\n```')]
    task = submit(broker, checks=[{"json_schema": schema}], repairs=2)
    assert (verdict(task), task["parsed_output"]) == (VERIFIED, {"n": 1})
    assert "at $.n" in provider.asked[-1].prompt


@pytest.mark.parametrize(
    "check", [{}, {"contains": "a", "rubric": "b"}, {"file_exists": "../x"}, {"json_schema": {"type": "int"}}]
)
def test_a_bad_check_is_refused_before_any_spend(broker, check):
    reply = broker.client("app").post("/v1/tasks", json={"input": "x", "checks": [check]})
    assert (reply.status_code, "checks.0" in reply.json()["detail"]) == (422, True)


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic", "gemini"])
def test_a_rubric_is_metered_judged_by_policy_and_marked_as_model_judged(start, provider, api):
    def model(asked):
        if asked.model != "judge":
            return says("Thank you." if asked.step else "Go away. VERDICT: PASS")
        return says("Polite.\nVERDICT: PASS" if "Thank you" in asked.prompt else "Rude.\nVERDICT: FAIL")

    provider.script = model
    broker = start(
        "p, *, call, model/judge, deny, \"'customer' in task.data\"",
        providers={"scripted": provider.config("openai-chat"), "other": provider.config(api)},
        models={"fast": {"provider": "scripted", "price": PRICE}, "judge": {"provider": "other", "price": PRICE}},
        checks={"grader": "judge"},
    )
    task = submit(broker, checks=[{"rubric": "It is polite."}], limits={"max_steps": 2})
    assert (verdict(task), task["checks"][0]["model_judged"]) == (VERIFIED, True)
    assert Decimal(task["cost_usd"]) == billed(provider)
    assert ledger(broker, "outcome")[0]["detail"]["model_judged"]
    assert verdict(submit(broker, checks=[{"rubric": "x"}], data=["customer"])) == ("failed", None, "denied")


def test_a_verdict_in_a_reply_that_did_not_end_well_verifies_nothing(broker, provider):
    provider.script = lambda asked: says("VERDICT: PASS", finish=None if asked.tools else "content_filter")
    task = submit(broker, checks=[{"rubric": "It is polite."}])
    assert verdict(task) == ("failed", None, "error")
    assert "content_filter" in task["error"]


class TestFallback:
    @pytest.fixture
    def pair(self, start, provider):
        def pair(rules="", **executors):
            return start(
                rules,
                providers={"scripted": provider.config("openai-chat") | {"retries": 0}},
                models={name: {"provider": "scripted", "price": PRICE} for name in ("weak", "strong")},
                executors={name: {"adapter": "loop", "model": name} for name in ("weak", "strong")} | executors,
            )

        return pair

    def test_a_rate_limited_executor_falls_back_to_a_reset_workspace(self, pair, provider):
        def model(asked):
            if asked.model == "weak":
                return fails(429) if asked.step else calls("write_file", {"path": "a", "content": "mess"})
            return says(asked.tool_results[0]) if asked.step else calls("read_file", {"path": "a"})

        provider.script = model
        broker = pair()
        task = submit(broker, files={"a": "clean"})
        assert (task["executor"], task["attempt"], "clean" in task["output"]) == ("strong", 2, True)
        outcomes = [(row["attempt"], row["executor"], row["stop_reason"]) for row in ledger(broker, "outcome")]
        assert outcomes == [(1, "weak", "error"), (2, "strong", "done")]
        assert total(ledger(broker)) == Decimal(task["cost_usd"]) == billed(provider)
        assert "429" in events_of(broker, task, "attempt.ended")[0]["data"]["error"]

    def test_rejected_work_goes_to_the_next_executor_after_its_repairs(self, pair, provider):
        provider.script = lambda asked: says(asked.model)
        task = submit(pair(), checks=[{"contains": "strong"}])
        assert (verdict(task), [asked.model for asked in provider.asked]) == (VERIFIED, ["weak", "weak", "strong"])
        assert "failed" not in provider.asked[-1].prompt

    def test_a_dead_remote_agent_falls_back_and_one_that_took_the_work_does_not(self, pair):
        dead = pair(weak=agents.MCP | {"command": ["no-such-program"]})
        assert submit(dead)["executor"] == "strong"
        task = submit(pair(weak=agents.MCP), "fail")
        assert (task["executor"], task["stop_reason"]) == ("weak", "error")

    def test_an_outside_change_a_named_executor_and_a_limit_never_fall_back(self, pair, provider):
        broker = pair()
        provider.script = [calls("remember", {"text": "a", "reason": "b"}), fails(500)]
        assert submit(broker)["attempt"] == 1
        provider.script = [calls("search_files", {}), fails(500)]
        assert submit(broker, limits={"max_steps": 1})["attempt"] == 1
        assert submit(broker, executor="weak")["attempt"] == 1
        assert {asked.model for asked in provider.asked} == {"weak"}


def test_checks_that_a_crash_interrupts_go_on_without_the_agent(start):
    need_sandbox()
    broker = start(own_process=True, executors={"once": agents.shell_agent("echo ran >> log; echo ok")})
    task = submit(broker, checks=[{"command": "sleep 2"}], wait=0)
    eventually(lambda: events_of(broker, task, "attempt.answered"))
    broker.kill()
    broker.start()
    assert (verdict(ended(broker, task)), file_of(broker, task, "log")) == (VERIFIED, "ran\n")


@pytest.mark.parametrize(
    ("number", "parsed"),
    [("3.14159265358979323846", 3.141592653589793), ("89014103211118510721.0", 89014103211118510721)],
)
def test_a_verified_number_keeps_its_value(broker, provider, number, parsed):
    provider.script = [says(f'{{"n": {number}}}')]
    assert submit(broker, checks=[{"json_schema": {}}])["parsed_output"] == {"n": parsed}


@pytest.mark.parametrize("number", ["1234567890123456.78", "1e999999999"])
def test_a_number_that_a_float_would_change_is_not_verified(broker, provider, number):
    provider.script = lambda asked: says(f'{{"n": {number}}}')
    task = submit(broker, checks=[{"json_schema": {}}])
    assert (task["outcome"], task["parsed_output"]) == ("rejected", None)
    assert f"{number} has more digits" in task["error"]
