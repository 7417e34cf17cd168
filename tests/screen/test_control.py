"""A person at the screen."""

import json
import socket
import time

from playwright.sync_api import expect

from broker.testing import Turn, calls, says
from tests.console.test_browser import check, press, sign_in
from tests.screen.support import (
    NAME_FIELD,
    PASSWORD,
    PASSWORD_FIELD,
    Person,
    Site,
    changes,
    files_with,
    screen_processes,
)
from tests.support import ended, eventually, items, refresh, sql, submit
from tests.support.receiver import Receiver
from tests.support.relay import server_tls

COLOUR_AT = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data].slice(0, 3)"
PASTE = """(text) => {
  const clipboardData = new DataTransfer();
  clipboardData.setData("text", text);
  document.activeElement.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""


def shows_page(page):
    """The picture has a white page where the display alone is black."""
    expect(page.locator("canvas")).to_be_visible()
    eventually(lambda: min(page.locator("canvas").evaluate(COLOUR_AT, [1000, 700])) > 200)


def test_a_person_signs_in_by_mouse_and_keyboard_and_no_key_is_recorded(
    start_screen, agent, site, page, collector, tmp_path
):
    exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_LOGS_EXPORTER": "otlp"}
    broker = start_screen(own_process=True, command=("serve", "--log-level", "debug"), env=exporting)
    task = submit(broker, "List my orders.", wait=0)
    sign_in(page, broker, "app", f"/tasks/{task['id']}")
    expect(page.get_by_role("heading", name="Screen")).to_be_hidden()
    agent.sees("Sign in", agent.call("screen_open", url=site.url))
    shows_page(page)
    agent.begin("screen_ask_person", reason="Sign in to <b>the shop</b>.")
    expect(page.locator(".screen-state")).to_contain_text("Sign in to <b>the shop</b>.")
    check(page)

    page.get_by_role("button", name="Take control").focus()
    page.keyboard.press("Enter")
    canvas = page.get_by_role("application")
    expect(canvas).to_be_focused()
    page.keyboard.press("Control+l")
    page.keyboard.type("mistyped-passw0rd.example\n")
    expect(page.locator(".screen-state")).to_contain_text("host/mistyped-passw0rd.example")
    eventually(lambda: canvas.evaluate(COLOUR_AT, [100, 500])[0] > 200)
    page.get_by_label("Address").fill(site.url)
    page.keyboard.press("Enter")
    eventually(lambda: canvas.evaluate(COLOUR_AT, [100, 500])[0] < 20)  # The form's button.
    scale = canvas.bounding_box()["width"] / 1280
    canvas.click(position={axis: value * scale for axis, value in NAME_FIELD.items()})
    page.keyboard.type("Adaa")
    page.keyboard.press("Backspace")
    page.keyboard.press("Tab")
    page.keyboard.type(PASSWORD[:10])
    page.keyboard.press("Shift+Escape")
    expect(page.get_by_role("button", name="Hand back")).to_be_focused()
    page.get_by_label("Text to type").fill(PASSWORD[10:])
    page.keyboard.press("Enter")
    check(page)
    assert agent.is_silent

    press(page, "Enter")
    press(page, "Hand back")
    agent.sees("Orders", agent.result())
    assert site.sign_ins == [("Ada", PASSWORD)]
    agent.reply(says("You have 3 orders."))
    expect(page.locator("#status")).to_contain_text("Succeeded")
    expect(page.locator("canvas")).to_be_hidden()

    assert changes(broker, task) == [("opened", None), ("wanted", None), ("taken", "app"), ("returned", "app")]
    summaries = [row["summary"] for row in items(broker.client("admin"), "/v1/audit")]
    assert f"app took control of the screen of the task {task['id']}." in summaries
    assert f"app handed back the screen of the task {task['id']}." in summaries
    assert summaries.count("app was allowed to watch a screen of the team support.") == 1
    broker.stop()
    (tmp_path / "exported").write_bytes(b"".join(body for _, body in collector.received))
    assert files_with(tmp_path, "List my orders.") and b"screen_ask_person" in (tmp_path / "exported").read_bytes()
    for typed in (PASSWORD[:9], "mistyped-passw0rd"):
        assert files_with(tmp_path, typed) == [] and typed not in json.dumps(agent.last.body)


def test_a_person_signs_in_on_a_phone(start_screen, agent, site, browser):
    broker = start_screen()
    task = submit(broker, wait=0)
    agent.sees("Sign in", agent.call("screen_open", url=site.url))
    with browser.new_context(viewport={"width": 390, "height": 800}, has_touch=True, color_scheme="dark") as phone:
        sign_in(page := phone.new_page(), broker, "app", f"/tasks/{task['id']}")
        press(page, "Take control")
        canvas = page.get_by_role("application")
        for field, text in ((PASSWORD_FIELD, PASSWORD), (NAME_FIELD, "ada")):
            scale = canvas.bounding_box()["width"] / 1280
            canvas.tap(position={axis: value * scale for axis, value in field.items()})
            page.get_by_label("Text to type").fill(text)
            press(page, "Type")
            page.get_by_role("button", name="Actual size").tap()
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
        press(page, "Enter")
        assert eventually(lambda: page.title() and site.sign_ins) == [("ada", PASSWORD)]


def test_a_person_pastes_into_a_site_that_has_the_companys_certificate(start_screen, agent, page, tmp_path):
    def paste(text):
        page.evaluate(PASTE, text)

    tls, certificate = server_tls(tmp_path, "shop.test")
    broker = start_screen(screen={"ca": certificate})
    task = submit(broker, wait=0)
    with Site(tls) as site, Site(server_tls(tmp_path / "broker0", "stranger.test")[0]) as stranger:
        assert "gstatic" not in agent.sees("Privacy error", agent.call("screen_open", url=stranger.url))
        agent.sees("Sign in", agent.call("screen_open", url=site.url))
        agent.call("screen_click", **NAME_FIELD)
        sign_in(page, broker, "app", f"/tasks/{task['id']}/screen")
        press(page, "Take control")
        expect(canvas := page.get_by_role("application")).to_be_focused()
        paste("x" * 10_001)
        expect(page.get_by_role("alert")).to_contain_text("Nothing was pasted")
        page.keyboard.type("meant for the next field")
        canvas.focus()
        # More than one request takes, and more characters than the keyboard has spare keys.
        name = "Съешь же ещё этих мягких французских булок 😀" + "x" * 2000
        paste(name + "\0\x1b\x85")
        page.keyboard.press("Tab")
        press(page, "Show")
        expect(page.get_by_label("Text to type")).to_have_attribute("type", "text")
        page.get_by_label("Text to type").fill("合言葉")
        press(page, "Type")
        press(page, "Enter")
        assert eventually(lambda: page.title() and site.sign_ins) == [(name, "合言葉")]

        page.get_by_label("Address").fill("localhost:8000/ready")
        with page.expect_request("**/input") as sent:
            press(page, "Open")
        assert "http://localhost:8000/ready" in sent.value.post_data_json["input"]
        expect(page.locator(".screen-state")).to_contain_text("Nothing listens at localhost:8000")
        broker.client("app").post(f"/v1/tasks/{task['id']}/cancel")
        expect(page.get_by_role("alert")).to_contain_text("Your control has ended")


def test_control_is_policy_and_holds_the_agent_and_its_clock(start_screen, agent, site):
    broker = start_screen("p, reader, read, tasks/support, allow\n")
    task = submit(broker, wait=0, limits={"timeout_s": 600})
    agent.sees("Sign in", agent.call("screen_open", url=site.url))
    owner, teammate, reader, admin = (Person(broker, task, name) for name in ("app", "other", "reader", "admin"))
    assert teammate.frame().headers["content-type"] == "image/jpeg"
    assert (reader.frame().status_code, Person(broker, task, "finance").frame().status_code) == (403, 404)
    assert (teammate.post("take").status_code, owner.send({"do": "type", "text": "x"}).status_code) == (403, 409)

    def worked_s():
        return json.loads(sql(broker, "SELECT state FROM tasks")[0]["state"])["active_ms"] / 1000

    began_at = time.monotonic()
    assert owner.post("take").is_redirect and owner.post("take").is_redirect
    taken_at, before_s = time.monotonic(), worked_s()
    click, typing = ("screen_click", NAME_FIELD), ("screen_type", {"text": "aimed at the old page\n"})
    agent.reply(Turn(tool_calls=[("write_file", {"path": "a.txt", "content": "a"}), click, typing]))
    owner.signs_in()
    assert (owner.frame().status_code, teammate.frame().status_code) == (200, 204)
    teammate.reads("app has control")
    assert {admin.post("take").status_code, admin.post("hand-back").status_code} == {409}
    assert admin.send({"do": "type", "text": "x"}).status_code == 409
    assert owner.send({"do": "press", "key": "a exec sh"}).status_code == 422
    assert owner.send({"do": "open", "text": "file:///etc/passwd"}).status_code == 422
    assert items(broker.client("app"), f"/v1/tasks/{task['id']}/files", limit=100)[-1]["path"] != "a.txt"
    assert agent.is_silent
    held_s = time.monotonic() - taken_at
    assert owner.post("hand-back").is_redirect
    assert ["Not run" in result for result in agent.asked().tool_results[-3:]] == [False, True, True]
    assert site.sign_ins == [("ada", PASSWORD)]
    # The task's working time has grown by no more than the time in which nobody had control.
    assert worked_s() - before_s <= time.monotonic() - began_at - held_s

    # An answer waits too, and a cancel does not.
    assert owner.post("take").is_redirect
    agent.reply(says("Done."))
    assert refresh(broker, task, wait=1)["status"] == "running"
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").json()["status"] == "cancelled"
    assert changes(broker, task)[-2:] == [("taken", "app"), ("abandoned", "app")]
    assert not screen_processes(broker) and owner.post("take").status_code == 409


def test_a_person_who_goes_away_or_never_comes_does_not_hold_the_agent(start_screen, agent, site):
    broker = start_screen(screen={"away_s": 2, "wait_s": 0.2})
    task = submit(broker, wait=0)
    agent.signs_in(site)
    assert "Nobody took control" in agent.call("screen_ask_person", reason="Confirm the order.")
    assert Person(broker, task).post("take").is_redirect
    assert "did not hand it back, so the screen was cleared" in agent.call("screen_look")
    agent.sees("Sign in", agent.call("screen_open", url=site.url))
    agent.reply(says("Done."))
    assert ended(broker, task)["status"] == "succeeded"
    assert changes(broker, task)[2:] == [("taken", "app"), ("abandoned", "app"), ("opened", None)]


def test_those_who_are_not_watching_hear_that_a_person_is_wanted(start_screen, agent):
    with Receiver() as hook, Receiver() as channel:
        targets = {"team": {"url": channel.url, "format": "slack"}}
        broker = start_screen(notifications=targets, public_url="http://broker.test")
        task = submit(broker, wait=0, webhook=hook.url)
        agent.begin("screen_ask_person", reason="Sign in to the payroll.")
        [sent], [posted] = eventually(lambda: hook.messages), eventually(lambda: channel.messages)
    assert (sent["type"], sent["data"]["status"], sent["data"]["waiting_for"]) == ("task.waiting", "waiting", "screen")
    assert sent["data"]["waiting"]["reason"] == "Sign in to the payroll."
    assert f"http://broker.test/tasks/{task['id']}/screen" in posted["text"] and "payroll" not in posted["text"]
    person = Person(broker, task)
    assert "for screen" in person.client.get("/tasks").text
    assert (with_status(broker, "waiting"), with_status(broker, "running")) == ([task["id"]], [])
    assert "Sign in to the payroll. <a" in person.client.get(f"/tasks/{task['id']}").text
    assert person.post("take").is_redirect
    assert (with_status(broker, "waiting"), with_status(broker, "running")) == ([], [task["id"]])
    assert person.post("hand-back").is_redirect

    agent.begin("screen_ask_person", reason="Once more.")
    assert refresh(broker, task)["waiting_for"] == "screen"
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "Leave it."})
    assert refresh(broker, task, wait=0)["status"] == "running"
    assert "Nobody took control" in agent.result()

    agent.begin("screen_ask_person", reason="A last time.")
    assert refresh(broker, task)["waiting_for"] == "screen"
    cancelled = broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").json()
    assert (cancelled["status"], cancelled["waiting_for"]) == ("cancelled", None)


def with_status(broker, status):
    return [task["id"] for task in items(broker.client("app"), "/v1/tasks", status=status)]


def test_a_caller_that_waits_for_the_answer_is_sent_to_the_screen(start_screen, provider):
    broker = start_screen()
    provider.script = [calls("screen_ask_person", {"reason": "Sign in."})]
    body = {"model": "auto", "messages": [{"role": "user", "content": "Get the orders."}]}
    reply = broker.client("app").post("/openai/v1/chat/completions", json=body)
    [task_id] = with_status(broker, "waiting")
    assert "take control of its screen" in reply.text and f"/tasks/{task_id}/screen" in reply.text


def test_a_page_that_is_left_open_does_not_keep_control_for_ever(start_screen, agent):
    broker = start_screen(screen={"max_control_s": 1})
    task = submit(broker, wait=0)
    agent.call("screen_look")
    person = Person(broker, task)
    assert person.post("take").is_redirect
    eventually(lambda: person.frame() and ("abandoned", "app") in changes(broker, task))


def test_in_a_cluster_any_node_shows_the_screen(start_screen, agent, site, backend):
    shared = backend("cluster")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    worker = start_screen(**shared | {"cluster": shared["cluster"] | {"node_url": f"http://127.0.0.1:{port}"}})
    worker.stop()
    worker.port = port
    worker.start()
    front = start_screen(**shared, own_process=True, command=("serve", "--no-work"))
    task = submit(front, wait=0)
    agent.sees("Sign in", agent.call("screen_open", url=site.url))
    person = Person(front, task)
    assert "data-screen" in person.client.get(f"/tasks/{task['id']}").text
    assert person.frame().content.startswith(b"\xff\xd8")
    assert Person(front, task, "other").post("take").status_code == 403
    assert person.post("take").headers["location"] == person.path
    person.reads("You have control")
    person.signs_in()
    assert person.post("hand-back").is_redirect
    agent.sees("Orders")
    assert site.sign_ins == [("ada", PASSWORD)]
