"""What one attempt, or one stretch of it, leaves to the next."""

import threading

from broker.testing import calls, fails, says
from tests.support import agents, ended, eventually, file_of, submit


def test_a_restart_while_a_rubric_is_judged_keeps_the_count_of_steps(start, provider):
    work = [calls("search_files", {}), calls("search_files", {}), says("ok")]
    turns = iter([*work, says("never", wait_for=threading.Event()), says("VERDICT: PASS")])
    provider.script = lambda asked: next(turns)
    broker = start(drain_s=0)
    task = submit(broker, wait=0, checks=[{"rubric": "It is polite."}], limits={"max_steps": 3})
    eventually(lambda: len(provider.served) == 4)
    broker.stop()
    broker.start()
    task = ended(broker, task)
    assert (task["outcome"], task["steps"]) == ("verified", 3)


def test_a_failed_attempts_files_do_not_pass_for_a_remote_agents(start, provider):
    provider.script = [calls("write_file", {"path": "half", "content": "done"}), fails(400)]
    executors = {"loop": {"adapter": "loop", "model": "fast"}, "remote": agents.MCP}
    broker = start(executors=executors, routes=[{"executors": ["loop", "remote"]}])
    task = submit(broker)
    assert (task["status"], task["executor"], file_of(broker, task, "half")) == ("succeeded", "remote", None)
