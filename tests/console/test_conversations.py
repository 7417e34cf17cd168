"""A task and its follow-ups as one conversation, in real Chromium and over plain HTTP."""

import base64
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from broker.console.answers import as_html
from broker.console.diffs import by_file
from broker.testing import calls, says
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
        expect(page.locator("#status")).to_contain_text("Succeeded")
    expect(page.locator(".said")).to_contain_text(["Sum the sales.", "And the south?", "Thanks."])
    expect(page.get_by_label("Message to the agent")).to_have_value("")
    check(page)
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
    page.get_by_label("Message to the agent").fill("One more thing.")
    may_end.set()
    expect(page.locator("#status")).to_contain_text("Succeeded")
    expect(listing.locator("tbody")).to_contain_text("Succeeded")
    press(page, "Steer")
    expect(page.locator("#state .said")).to_have_text("One more thing.")
    expect(page.locator(".turn")).to_contain_text("Write it.")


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


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)>",
        "![x](https://elsewhere.example/?secret)",
        "[x](javascript:alert(1)) [y](/sign-out) [z](data:text/html,a)",
        '```"><img src=x>\na\n```',
        '["<img src=x>"]',
    ],
)
def test_an_answer_fetches_and_runs_nothing(text):
    html = as_html(text)
    assert "<img" not in html and html.count("href=") == html.count('href="https://')


def test_json_keeps_its_digits_and_no_answer_makes_a_huge_page():
    assert "89014103211118510720,\n  1.10" in as_html("[89014103211118510720,1.10]")
    wide_tables = ("|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200 + "\n") * 30
    references = f"[a]: https://a.example/{'a' * 20_000}\n\n" + "[a] " * 5000
    for text in (wide_tables, references, "[" * 20_000 + "]" * 20_000, "[" * 900 + "1," * 20_000 + "1" + "]" * 900):
        assert len(as_html(text)) < 300_000


def test_a_diff_is_split_by_file_and_numbered():
    diff = 'diff --git "a/\\303\\244 b" "b/\\303\\244 b"\n--- x\n+++ x\n@@ -7,2 +9,2 @@\n same\n-old\n+diff --git a b\n'
    changed, binary = by_file(diff + "diff --git a/c d.png b/c d.png\nnew file mode 100644\nGIT binary patch\nzabc\n")
    assert changed.path == "ä b" and [line[2:] for line in changed.lines[1:]] == [(7, 9), (8, None), (None, 10)]
    assert (binary.path, binary.notes, binary.lines) == ("c d.png", ["added", "binary"], [])
