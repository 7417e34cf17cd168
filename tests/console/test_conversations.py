"""A task and its follow-ups as one conversation, in real Chromium and over plain HTTP."""

import base64
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from broker.config.load import load_config
from broker.events import ModelText
from broker.executor import Guarantees
from broker.journal import tasks
from broker.store import write_once
from broker.testing import calls, says
from broker_adapters.loop import Loop
from tests.console.test_browser import PIXEL, check, press, sign_in
from tests.console.test_console import browser as http_client
from tests.console.test_console import token
from tests.support import ended, events_of, eventually, file_of, items, refresh, submit

ANSWER = "## Sales\n\n| Region | Sum |\n|---|--:|\n| North | 12 |\n\nRun `sum.py`:\n\n```python\nprint(12)\n```"
PASTE = """([field, bytes]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png"));
    field.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
}"""

DROP = """(names) => {
    const dataTransfer = new DataTransfer();
    for (const name of names) dataTransfer.items.add(new File([new Uint8Array([0, 255])], name));
    const drop = new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true});
    return document.querySelector("h1").dispatchEvent(drop);
}"""


def tasks_of(broker):
    return items(broker.client("app"), "/v1/tasks")[::-1]


def test_files_go_in_and_follow_ups_make_one_conversation(broker, provider, page):
    provider.script = lambda asked: (
        calls("write_file", {"path": "änderung.txt", "content": "one\ntwo\n"}) if asked.step == 0 else says(ANSWER)
    )
    sheet, picture = b"\xef\xbb\xbfregion;sum\r\nNorth;12\r\n", base64.b64decode(PIXEL)
    sign_in(page, broker, "app", "/tasks/new")
    prompt = page.get_by_label("What should be done?")
    prompt.fill("Sum the sales.")
    page.reload()
    expect(prompt).to_have_value("Sum the sales.")
    page.get_by_label("Attach").set_input_files({"name": "sales.csv", "mimeType": "text/csv", "buffer": sheet})
    for _ in range(2):
        page.evaluate(PASTE, [prompt.element_handle(), list(picture)])
    prompt.press("Control+Enter")

    expect(page.locator("h1")).to_have_text("Sum the sales.")
    expect(page.locator(".said a")).to_have_text(["sales.csv", "image.png", "image-2.png"])
    expect(page.locator("#output code .number")).to_have_text("12")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for button, copied in (("Copy code", "print(12)"), ("Copy", ANSWER)):
        press(page, button)
        eventually(lambda copied=copied: page.evaluate("navigator.clipboard.readText()") == copied)
    expect(page.locator("#output td.right")).to_have_text("12")
    expect(page.locator("#workspace summary").first).to_contain_text("änderung.txt added +2")
    expect(page.locator(".diff .added").last).to_have_attribute("data-numbers", "        2")
    [first] = tasks_of(broker)
    assert "sales.csv, image.png, image-2.png" in provider.asked[0].prompt
    for name, content in {"sales.csv": sheet, "image.png": picture, "image-2.png": picture}.items():
        assert broker.client("app").get(f"/v1/tasks/{first['id']}/files/{name}").content == content
    with page.expect_download() as started:
        press(page, "Download", "link")
    assert Path(started.value.path()).read_text() == ANSWER

    for turn, text in enumerate(("And the south?", "Thanks."), 1):
        page.get_by_label("Message to the agent").fill(text)
        page.keyboard.press("Control+Enter")
        expect(page.locator(".turn")).to_have_count(turn)
        expect(page.get_by_label("Message to the agent")).to_be_focused()
        expect(page.locator("#status")).to_be_in_viewport()
        expect(page.locator("#status")).to_contain_text("Succeeded")
    expect(page.locator(".said")).to_contain_text(["Sum the sales.", "And the south?", "Thanks."])
    expect(page.get_by_label("Message to the agent")).to_have_value("")
    check(page)
    press(page, "Whole conversation", "link")
    expect(page.locator(".diff .added")).to_have_text(["+one", "+two"])
    page.go_back()
    press(page, "Changes and timeline", "link")
    expect(page.get_by_text("The conversation has gone on.")).to_be_visible()
    expect(page.get_by_label("Message to the agent")).to_have_count(0)
    press(page, "Tasks", "link")
    expect(page.locator("tbody tr")).to_contain_text(["3 turns Sum the sales."])
    expect(page.locator("tbody tr")).to_have_count(1)


def test_a_task_at_its_limit_goes_on_with_more_or_starts_again(broker, provider, page):
    provider.script = lambda asked: says("Done.") if asked.step > 1 else calls("read_file", {"path": "a.txt"})
    first = submit(broker, "Read it.", files={"a.txt": "a"}, limits={"max_steps": 1})
    sign_in(page, broker, "app", f"/tasks/{first['id']}")
    expect(page.locator("#state")).to_contain_text("Go on from here in a follow-up with a higher limit.")
    check(page)
    press(page, "Start again")
    expect(page.locator("#facts")).to_contain_text("2 of 2")
    press(page, "Go on")
    expect(page.locator("#output")).to_have_text("Done.")
    _, again, last = tasks_of(broker)
    assert [task["limits"]["max_steps"] for task in (again, last)] == [2, 4]
    assert file_of(broker, again, "a.txt") == "a"
    assert [events_of(broker, task)[0]["data"].get("follows") for task in (again, last)] == [None, again["id"]]


def test_open_pages_stay_current_and_a_late_steer_becomes_a_follow_up(broker, provider, page):
    may_write, may_end = threading.Event(), threading.Event()

    def script(asked):
        (may_end if asked.step else may_write).wait(60)
        return says("Done.") if asked.step else calls("write_file", {"path": "a.txt", "content": "new\n"})

    provider.script = script
    first = broker.client("app").post("/v1/tasks", json={"input": "Write it."}).json()
    sign_in(page, broker, "app", f"/tasks/{first['id']}")
    (listing := page.context.new_page()).goto(f"{broker.url}/tasks")
    expect(page.locator("#workspace")).to_contain_text("no files")
    may_write.set()
    expect(page.locator("#workspace")).to_contain_text("+new")
    expect(page.locator("#steer")).to_contain_text("reads a message at its next step")
    page.get_by_label("Message to the agent").fill("One more thing.")
    may_end.set()
    expect(page.locator("#status")).to_contain_text("Succeeded")
    expect(listing.locator("tbody")).to_contain_text("Succeeded")
    press(page, "Follow up")
    expect(page.locator("#state .said")).to_have_text("One more thing.")
    expect(page.locator(".turn")).to_contain_text("Write it.")


def test_files_that_are_dropped_anywhere_are_listed_and_can_be_taken_out(broker, page):
    sign_in(page, broker, "app", f"/tasks/{submit(broker)['id']}")
    assert page.evaluate(DROP, ["a.bin", "b.bin"]) is False, "the browser would leave the page"
    page.get_by_label("Attach").set_input_files({"name": "c.txt", "mimeType": "text/plain", "buffer": b"c"})
    press(page, "Remove a.bin")
    expect(page.locator(".attach button")).to_have_text(
        ["b.bin \N{MULTIPLICATION SIGN}", "c.txt \N{MULTIPLICATION SIGN}"]
    )
    page.get_by_label("Message to the agent").fill("These.")
    press(page, "Follow up")
    expect(page.locator("#state .said a")).to_have_text(["b.bin", "c.txt"])
    second = ended(broker, tasks_of(broker)[-1])
    assert broker.client("app").get(f"/v1/tasks/{second['id']}/files/b.bin").content == b"\0\xff"


def test_a_reply_shows_while_it_is_written(broker, provider, page):
    provider.script = [says("**Early** words. " * 2 + "Late " * 2000, chunks=300, chunk_delay_s=0.2)]
    sign_in(page, broker, "app", "/tasks/new")
    page.keyboard.type("Write.")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#unfinished strong")).to_have_text(["Early", "Early"])
    expect(page.locator("#unfinished")).to_contain_text("Late " * 15)
    expect(page.locator("#status")).to_contain_text("Running")
    press(page, "Stop")
    expect(page.locator("#unfinished")).to_have_count(0)


def test_a_long_reply_keeps_its_start_and_does_not_push_the_steps_off_the_timeline(broker, provider):
    provider.script = [says("Done.", wait_for=(may_end := threading.Event()))]
    task, client = submit(broker, wait=0), http_client(broker, "app")
    eventually(lambda: provider.asked)
    pieces = [ModelText(f"word{number} ") for number in range(500)]
    write_once(load_config(broker.config_path), lambda db: [tasks.annotate(db, task["id"], each) for each in pieces])
    shown = client.get(f"/tasks/{task['id']}").text
    assert "".join(piece.text for piece in pieces).strip() in shown and "Started on loop" in shown
    may_end.set()
    ended(broker, task)
    shown = client.get(f"/tasks/{task['id']}").text
    assert "word499" not in shown and "Started on loop" in shown and "Earlier events" not in shown


@pytest.mark.parametrize(
    ("guarantees", "promise"),
    [({"continues_conversations": True, "resumable": True}, "finished its turn"), ({}, "may not read")],
)
def test_the_page_promises_only_what_the_adapter_guarantees(start, provider, monkeypatch, guarantees, promise):
    monkeypatch.setattr(Loop, "guarantees", Guarantees(metered=True, gated=True, **guarantees))
    provider.script = [says("Done.", wait_for=threading.Event())]
    broker = start()
    assert promise in http_client(broker, "app").get(f"/tasks/{submit(broker, wait=0)['id']}").text


def test_a_long_thread_does_not_crowd_others_out_of_the_list(broker, monkeypatch):
    monkeypatch.setattr("broker.console.pages.tasks.PAGE", 4)
    submit(broker, "The older one.")
    turn = submit(broker)
    for _ in range(5):
        turn = submit(broker, follows=turn["id"])
    listed = http_client(broker, "app").get("/tasks").text
    assert "6 turns" in listed and "The older one." in listed and "Older tasks" not in listed


def test_a_message_goes_to_the_newest_turn_and_only_once(broker, provider):
    provider.script = lambda asked: calls("ask_user", {"question": "Which?"}) if asked.step == 1 else says("Done.")
    first, client = submit(broker), http_client(broker, "app")

    def send(text, once, **files):
        form = {"csrf": token(client), "text": text, "once": once}
        return client.post(f"/tasks/{first['id']}/messages", data=form, files=files or None)

    for _ in range(2):
        assert send("More.", "a", files=("b.txt", b"b\r\n"), more=("a.png", b"\x89PNG")).is_redirect
    _, second = tasks_of(broker)
    eventually(lambda: refresh(broker, second)["waiting_for"] == "input")
    assert send("That one.", "b").is_redirect
    assert ended(broker, second)["status"] == "succeeded"
    assert send("That one.", "b").is_redirect
    assert len(tasks_of(broker)) == 2 and file_of(broker, second, "b.txt") == "b\r\n"
    assert client.get(f"/tasks/{second['id']}/files/a.png").content == b"\x89PNG"
    assert [event["data"]["text"] for event in events_of(broker, second, "task.message")] == ["That one."]
    assert "Which?" in client.get(f"/tasks/{second['id']}").text.partition('class="said"><small>app')[0]

    admin = http_client(broker, "admin")
    form = {"csrf": token(admin), "text": "x"}
    for action in ("messages", "retry"):
        assert admin.post(f"/tasks/{second['id']}/{action}", data=form).status_code == 403
    assert admin.post("/sign-in", files={"key": ("a", b"a")}).status_code < 500


@pytest.mark.parametrize("path", ["/tasks/new", "/tasks/new/preview"])
def test_a_mistake_in_a_new_task_is_told_in_plain_words(broker, path):
    client = http_client(broker, "app")
    shown = client.post(path, data={"csrf": token(client), "input": "x", "kind": "a b!"}).text
    assert "use letters, digits" in shown and "pattern" not in shown


@pytest.mark.parametrize("ending", ["stopped", "at its limit", "answered"])
def test_a_message_that_was_not_read_goes_with_the_next_one(broker, provider, ending):
    go, client = threading.Event(), http_client(broker, "app")
    provider.script = [calls("read_file", {"path": "a.txt"}, wait_for=go), says("Done."), says("Again.")]
    limits = {"max_steps": 1} if ending == "at its limit" else {}
    first = submit(broker, "Clean up.", files={"a.txt": "a"}, limits=limits, wait=0)
    path, form = f"/tasks/{first['id']}", {"csrf": token(client)}
    eventually(lambda: provider.asked)
    client.post(f"{path}/messages", data=form | {"text": "Leave prod alone."})
    if ending == "stopped":
        client.post(f"{path}/cancel", data=form)
        ended(broker, first)
    go.set()
    ended(broker, first)
    assert ("not read before" in client.get(path).text) == (ending != "answered")
    client.post(f"{path}/messages", data=form | {"text": "", "if_empty": "Go on."})
    second = ended(broker, tasks_of(broker)[-1])
    sent = "Go on." if ending == "answered" else "Leave prod alone.\n\nGo on."
    assert events_of(broker, second)[0]["data"]["input"] == sent


def test_an_answer_that_a_message_came_after_is_shown_once(broker, provider):
    provider.script = [says("First answer.", wait_for=(go := threading.Event())), says("Second answer.")]
    task, client = submit(broker, wait=0), http_client(broker, "app")
    eventually(lambda: provider.asked)
    client.post(f"/tasks/{task['id']}/messages", data={"csrf": token(client), "text": "Thanks."})
    go.set()
    ended(broker, task)
    conversation = client.get(f"/tasks/{task['id']}").text.partition('id="steer"')[0]
    assert [conversation.count(f"{which} answer.") for which in ("First", "Second")] == [1, 1]


def test_a_failed_task_takes_a_message_and_new_limits_together(broker, provider, page):
    provider.script = lambda asked: says("Done.") if "Skip" in str(asked.body) else calls("read_file", {"path": "a"})
    sign_in(page, broker, "app", f"/tasks/{submit(broker, limits={'max_steps': 1})['id']}")
    page.refusals = 1
    page.get_by_label("Cost limit in USD").fill("0.1")
    page.get_by_label("Message to the agent").fill("Skip that file.")
    press(page, "Start again")
    expect(page.get_by_role("alert")).to_contain_text("sends the request as it was")
    page.get_by_label("Message to the agent").press("Control+Enter")
    expect(page.locator("#output")).to_have_text("Done.")
    expect(page.locator("#state .said")).to_have_text("Skip that file.")
    assert [task["limits"]["max_cost_usd"] for task in tasks_of(broker)] == ["1.00", "0.10"]


def test_a_turn_that_was_started_again_leads_to_the_new_one(broker, provider):
    first, client = submit(broker, "The start."), http_client(broker, "app")
    provider.script = lambda asked: calls("read_file", {"path": "a"})
    failed = submit(broker, "More.", follows=first["id"], limits={"max_steps": 1})
    provider.script = lambda asked: says("Done.")
    client.post(f"/tasks/{failed['id']}/retry", data={"csrf": token(client)})
    again = ended(broker, tasks_of(broker)[-1])
    shown = client.get(f"/tasks/{failed['id']}").text
    assert f'started again. <a href="/tasks/{again["id"]}"' in shown and "Message to the agent" not in shown
    assert client.get("/tasks").text.count("started again") == 1
    assert [client.get("/tasks").text.count(cost) for cost in ("$0.0004", "$0.0002")] == [1, 1]
    assert "Turn 2 of 2 in “The start.”" in client.get("/tasks?status=failed").text


def test_an_idle_list_shows_a_new_task(broker, page):
    sign_in(page, broker, "app", "/tasks")
    submit(broker, "From elsewhere.")
    expect(page.locator("#found")).to_contain_text("From elsewhere.", timeout=60_000)


def test_switching_playbook_keeps_the_form_and_its_mistakes_name_labels(broker, page):
    (folder := broker.config_path.with_name("playbooks")).mkdir()
    (folder / "count.md").write_text("---\nfields: {how_many: {type: integer}}\n---\nCount.")
    eventually(lambda: items(broker.client("app"), "/v1/playbooks"))
    sign_in(page, broker, "app", "/tasks/new")
    page.refusals = 3
    page.get_by_label("What should be done?").fill("These rows.")
    page.get_by_label("Cost limit in USD").fill("0.5")
    page.get_by_label("Attach").set_input_files({"name": "a.csv", "mimeType": "text/csv", "buffer": b"1"})
    press(page, "count", "link")
    page.get_by_label("How many").fill("1.5")
    press(page, "Start the task")
    expect(page.get_by_role("alert")).to_have_text("How many must be of type integer.")
    page.get_by_label("How many").fill("2")
    page.get_by_text("Repository and labels").click()
    for label, wrong, told in (
        ("Labels", "a b=c", "Labels, one"),
        ("Branch or commit", "main", "Git repository: fill"),
    ):
        page.get_by_label(label).fill(wrong)
        press(page, "Start the task")
        expect(page.get_by_role("alert")).to_contain_text(told)
        page.get_by_label(label).fill("")
    press(page, "Start the task")
    expect(page.locator("#state .said")).to_contain_text("These rows.")
    [task] = tasks_of(broker)
    assert (task["kind"], task["limits"]["max_cost_usd"]) == ("count", "0.50")
    assert file_of(broker, ended(broker, task), "a.csv") == "1"


def test_an_attached_file_keeps_a_quotation_mark_in_its_name(broker, page):
    sign_in(page, broker, "app", "/tasks/new")
    page.get_by_label("What should be done?").fill("Read it.")
    page.get_by_label("Attach").set_input_files({"name": '27" screen.txt', "mimeType": "text/plain", "buffer": b"a"})
    press(page, "Start the task")
    expect(page.locator(".said a")).to_have_text('27" screen.txt')
