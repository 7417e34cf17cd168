"""What people say to a task, and their edits of its todos, at the moments when those are easily mistaken."""

import threading
from dataclasses import replace

import pytest

from broker.testing import calls, says
from tests.support import ended, events_of, eventually, file_of, items, refresh, submit

ASK = "p, *, call, tool/write_file, ask\n"
DEPLOY = calls("write_file", {"path": "deployed", "content": "yes"})


def tell(broker, task, text):
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": text}).is_success


def told_during_the_first_call(broker, provider, text, first, *others, **request):
    first = replace(first, wait_for=threading.Event())
    provider.script = [first, *others]
    task = submit(broker, wait=0, **request)
    eventually(lambda: provider.asked)
    tell(broker, task, text)
    first.wait_for.set()
    return refresh(broker, task)


def decide(broker, approval_id, **more):
    return broker.client("lead").post(f"/v1/approvals/{approval_id}", json={"decision": "approve", **more})


def test_a_steer_is_no_answer_to_a_question_that_comes_after_it(broker, provider):
    task = told_during_the_first_call(
        broker, provider, "Be brief.", calls("ask_user", {"question": "Which?"}), says("ok")
    )
    assert (task["waiting_for"], task["waiting"]["question"]) == ("input", "Which?")
    broker.stop()
    broker.start()
    tell(broker, task, "The red one.")
    assert ended(broker, task)["next_steps"] == []
    steer, answer = provider.asked[-1].tool_results[0].splitlines()[1:3]
    assert (steer, answer) == ("Said separately, and not in answer to your question: Be brief.", "The red one.")
    assert len(events_of(broker, task, "task.waiting")) == 1


def test_thanks_does_not_take_the_place_of_the_answer(broker, provider):
    task = told_during_the_first_call(broker, provider, "thanks", says("It is 42."), says("You are welcome."))
    assert task["output"] == "It is 42.\n\nYou are welcome."
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/rerun").json()["difference"] is None


def test_the_answer_is_kept_when_the_reply_to_thanks_fails(broker, provider):
    task = told_during_the_first_call(broker, provider, "thanks", says("It is 42."), limits={"max_steps": 1})
    assert (task["stop_reason"], task["output"]) == ("max_steps", "It is 42.")


@pytest.mark.parametrize(
    ("last", "outcome", "earlier"), [('{"n": 42}', "verified", None), ("Sorry.", "rejected", ['{"n": 42}'])]
)
def test_an_answer_that_has_to_be_json_is_never_joined_to_a_reply(broker, provider, last, outcome, earlier):
    turns = says('{"n": 42}'), says("You are welcome."), says(last)
    task = told_during_the_first_call(broker, provider, "thanks", *turns, checks=[{"json_schema": {}}], repairs=1)
    assert (task["outcome"], task["output"], task["detail"].get("earlier_answers")) == (outcome, last, earlier)


def test_a_repaired_answer_replaces_the_one_that_failed(broker, provider):
    provider.script = [says("I forgot."), calls("write_file", {"path": "a", "content": ""}), says("Written.")]
    assert submit(broker, checks=[{"file_exists": "a"}], repairs=1)["output"] == "Written."


def test_a_call_that_waits_for_approval_does_not_run_past_a_message(start, provider):
    broker = start(ASK)
    provider.script = lambda asked: says("Not deployed.") if "do not deploy" in asked.prompt else DEPLOY
    task = submit(broker)
    approval_id = task["waiting"]["approval_id"]
    tell(broker, task, "do not deploy")
    assert (ended(broker, task)["output"], file_of(broker, task, "deployed")) == ("Not deployed.", None)
    assert (refresh(broker, task)["unresolved_errors"], refresh(broker, task)["next_steps"]) == ([], [])
    shown = broker.client("lead").get(f"/v1/approvals/{approval_id}").json()
    assert [(message["by"], message["text"]) for message in shown["messages"]] == [("app", "do not deploy")]
    assert (shown["status"], decide(broker, approval_id).status_code) == ("withdrawn", 409)


def test_an_agent_that_still_wants_the_call_keeps_its_approval_and_the_approver_has_to_read(start, provider):
    broker = start(ASK)
    provider.script = [DEPLOY, DEPLOY, says("Deployed.")]
    task = submit(broker)
    tell(broker, task, "Mind the cache.")
    eventually(lambda: len(provider.asked) == 2 and refresh(broker, task)["waiting_for"])
    [approval] = items(broker.client("lead"), "/v1/approvals")
    assert (approval["id"], len(approval["messages"])) == (task["waiting"]["approval_id"], 1)
    assert decide(broker, approval["id"]).json()["code"] == "new_message"
    assert decide(broker, approval["id"], messages_seen=0).json()["code"] == "new_message"
    assert decide(broker, approval["id"], messages_seen=1).is_success
    assert (ended(broker, task)["output"], file_of(broker, task, "deployed")) == ("Deployed.", "yes")


def test_an_approval_that_was_given_does_not_run_past_a_message_either(start, provider):
    hold, narrow = threading.Event(), {"loop": {"adapter": "loop", "model": "fast", "max_running": 1}}
    broker = start(ASK, executors=narrow)
    provider.script = lambda asked: (
        says("ok", wait_for=hold) if "Hang" in asked.prompt else says("Stopped.") if asked.step else DEPLOY
    )
    task = submit(broker)
    submit(broker, "Hang", wait=0)
    eventually(lambda: len(provider.asked) == 2)
    decide(broker, task["waiting"]["approval_id"])
    tell(broker, task, "do not deploy")
    hold.set()
    assert (ended(broker, task)["output"], file_of(broker, task, "deployed")) == ("Stopped.", None)


@pytest.mark.parametrize("sends_version", [True, False])
def test_an_edit_of_the_todos_keeps_what_the_agent_has_finished_since(broker, provider, sends_version):
    def todos(**statuses):
        return [{"text": text, "status": status} for text, status in statuses.items()]

    ask = calls("ask_user", {"question": "Go on?"})
    lists = todos(a="open", b="open", c="open"), todos(a="done", b="done", c="doing", d="open")
    provider.script = [turn for listed in lists for turn in (calls("write_todos", {"todos": listed}), ask)]
    task, client = submit(broker), broker.client("app")
    read = client.get(path := f"/v1/tasks/{task['id']}/todos").json()
    tell(broker, task, "Yes.")
    eventually(lambda: len(events_of(broker, task, "task.waiting")) == 2)
    edit = {"todos": read["todos"] + todos(e="open")} | ({"version": read["version"]} if sends_version else {})
    saved = client.put(path, json=edit).json()
    merged = todos(a="done", b="done", c="doing", e="open", d="open")
    assert saved["todos"] == (merged if sends_version else todos(a="done", b="done", c="open", e="open"))
    saved["todos"][0]["status"] = "open"
    assert client.put(path, json=saved).json()["todos"] == client.get(path).json()["todos"] == saved["todos"]


@pytest.mark.parametrize("sends_version", [True, False])
def test_an_edit_tells_two_todos_with_one_text_apart(broker, provider, sends_version):
    def tests(*statuses):
        return [{"text": "Run the tests", "status": status} for status in statuses]

    lists, ask = (tests("open", "open"), tests("done", "open")), calls("ask_user", {"question": "Go on?"})
    provider.script = [turn for listed in lists for turn in (calls("write_todos", {"todos": listed}), ask)]
    task, client = submit(broker), broker.client("app")
    read = client.get(path := f"/v1/tasks/{task['id']}/todos").json()
    tell(broker, task, "Yes.")
    eventually(lambda: len(events_of(broker, task, "task.waiting")) == 2)
    assert client.put(path, json=read if sends_version else {"todos": read["todos"]}).json()["todos"] == lists[1]


@pytest.mark.parametrize("sends_version", [True, False])
def test_a_reworded_todo_stays_done_and_another_in_its_place_does_not(broker, provider, sends_version):
    def todos(status, *texts):
        return [{"text": text, "status": status} for text in texts]

    ask = calls("ask_user", {"question": "Go on?"})
    lists = [todos(status, "Write the tests", "Tag it") for status in ("open", "done")]
    provider.script = [turn for listed in lists for turn in (calls("write_todos", {"todos": listed}), ask)]
    task, client = submit(broker), broker.client("app")
    read = client.get(path := f"/v1/tasks/{task['id']}/todos").json()
    tell(broker, task, "Yes.")
    eventually(lambda: len(events_of(broker, task, "task.waiting")) == 2)
    edit = {"todos": todos("open", "Ask Bo", "Write the unit tests", "Update the changelog")}
    saved = client.put(path, json=read | edit if sends_version else edit).json()
    assert [todo["status"] for todo in saved["todos"]] == ["open", "done", "open"]
