"""Reviewing work in real Chromium: changes, checks, the files that a task made, and approvals."""

import base64
import select
import socket

import pytest
from playwright.sync_api import expect

from broker.testing import calls, says
from tests.console.test_browser import PIXEL, check, press, sign_in
from tests.console.test_console import browser as http_client
from tests.support import eventually, need_sandbox, refresh, submit

PDF = """%PDF-1.1
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj
2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /MediaBox [0 0 200 100]>> endobj
trailer <</Root 1 0 R>>
"""
REPORT = """<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="style.css">
<style>body > h1 { font-size: 40px }</style>
<h1>Sales</h1><img id="chart" src="chart.png"><script>document.querySelector("h1").remove()</script>
<link rel="preconnect" href="AWAY"><LINK/rel=prefetch href="AWAY"><link rel="stylesheet" href="AWAY/a.css">
<link href="AWAY"\xa0rel="stylesheet" rel="preconnect">
<meta http-equiv="refresh" content="0; url=AWAY"><img src="AWAY/a.png"><img src="/spend/export">
<iframe src="AWAY"></iframe><iframe srcdoc="&lt;link rel=preconnect href=AWAY>"></iframe>
<p><a href="AWAY" target="_top">Away</a> <a href="AWAY">Here</a></p><form action="AWAY"><button>Send</button></form>
<style>@import "AWAY/b.css"; body { background: url(AWAY/b.png) }</style><video src="AWAY/a.mp4" autoplay></video>
"""


def test_a_large_change_lists_every_file_and_a_passed_check_has_its_output(broker, provider, page):
    need_sandbox()
    provider.script = [calls("shell", {"command": "for n in $(seq 100 140); do echo pass > $n.py; done"}), says("ok")]
    task = submit(broker, checks=[{"command": "ls | wc -l"}])
    sign_in(page, broker, "app", f"/tasks/{task['id']}")
    page.locator("#state").get_by_text("Output").click()
    expect(page.locator("#state details pre")).to_have_text("41")
    expect(page.locator(".changes summary")).to_have_count(41)
    expect(page.locator(".diff")).to_have_count(20)
    page.locator(".changes summary", has_text="140.py").press("Enter")
    expect(page.locator(".diff")).to_have_count(21)
    expect(page.locator(".diff .added .keyword").last).to_have_text("pass")
    check(page)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_page_that_a_task_made_shows_with_no_script_and_no_network(broker, browser, encoding):
    with socket.create_server(("127.0.0.1", 0)) as away, browser.new_context() as context:
        report = REPORT.replace("AWAY", f"http://127.0.0.1:{away.getsockname()[1]}").encode(encoding)
        files = {"r.html": {"base64": base64.b64encode(report).decode()}, "chart.png": {"base64": PIXEL}}
        path = f"/tasks/{submit(broker, files=files | {'style.css': 'h1 { color: teal }'})['id']}"
        sign_in(page := context.new_page(), broker, "app", path)
        answered = []
        page.on("response", lambda response: answered.append(response.url))
        page.goto(f"{broker.url}{path}/files/r.html?inline")
        page.goto(f"{broker.url}{path}/view/r.html")
        if encoding == "utf-8":
            frame = page.frame_locator("iframe")
            expect(frame.locator("h1")).to_have_css("color", "rgb(0, 128, 128)")
            expect(frame.locator("h1")).to_have_css("font-size", "40px")
            expect(frame.locator("#chart")).to_have_js_property("naturalWidth", 1)
            for text in ("Away", "Here", "Send"):
                frame.get_by_text(text, exact=True).click()
        page.reload()
        assert select.select([away], [], [], 0)[0] == [] and not any("/spend" in url for url in answered)


def test_images_pdfs_and_text_are_shown_and_anything_else_is_a_download(broker, page):
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"><script>alert(1)</script></svg>'
    files = {"a.png": {"base64": PIXEL}, "a.svg": svg, "a.pdf": PDF, "a.md": "# Notes", "a.bin": {"base64": "AAE="}}
    path = f"/tasks/{submit(broker, files=files)['id']}"
    sign_in(page, broker, "app", path)
    for name, width in (("a.png", 1), ("a.svg", 7)):
        page.goto(f"{broker.url}{path}/view/{name}")
        expect(page.locator(".viewer img")).to_have_js_property("naturalWidth", width)
    page.goto(f"{broker.url}{path}/view/a.md")
    expect(page.locator(".markdown h1")).to_have_text("Notes")
    check(page)
    page.goto(f"{broker.url}{path}/view/a.bin")
    expect(page.locator(".viewer")).to_contain_text("cannot be shown")
    page.goto(f"{broker.url}{path}/view/a.pdf")
    eventually(lambda: page.wait_for_timeout(20) or any(f.url.startswith("chrome-extension:") for f in page.frames))

    client = http_client(broker, "app")
    for name in ("a.svg", "a.md", "a.bin"):
        assert client.get(f"{path}/files/{name}?inline").headers["content-disposition"].startswith("attachment")
    assert http_client(broker, "other").get(f"{path}/view/a.md").status_code == 404


def test_an_approver_reads_the_command_the_agents_reason_and_past_decisions(start, provider, page):
    command = 'rm -rf "build" &&\n  make\u202e'
    provider.script = [
        calls("shell", {"command": "rm -rf ."}),
        calls("shell", {"command": command}, text="The build is stale."),
        says("Left."),
    ]
    rules = "p, *, call, tool/shell, ask\np, other, read, tasks/support, allow\n"
    need_sandbox()
    broker = start(rules)
    task = submit(broker)
    sign_in(page, broker, "lead", "/approvals")
    expect(page.locator("main")).not_to_contain_text("The agent says")
    page.get_by_label("Reason").fill("Too much.")
    press(page, "Deny")
    expect(page.get_by_text("The agent is told your reason.")).to_be_visible()
    first = task["waiting"]["approval_id"]
    eventually(lambda: (refresh(broker, task)["waiting"] or {}).get("approval_id", first) != first)
    page.goto(f"{broker.url}/approvals")
    assert page.locator("pre code").text_content() == 'rm -rf "build" &&\n  make\\u202e'
    expect(page.get_by_text('"timeout_s"')).to_be_hidden()
    expect(page.locator("dl")).to_contain_text("The build is stale.")
    expect(page.locator("dl")).to_contain_text("Denied shell rm -rf . by lead: Too much.")
    check(page)
    press(page, "Past decisions", "link")
    expect(page.locator("tbody tr")).to_contain_text(["Too much."])
    check(page)
    assert "Too much." not in http_client(broker, "finance").get("/approvals/decided").text

    sign_in(page, broker, "other", f"/tasks/{task['id']}")
    press(page, "See what is asked", "link")
    expect(page.get_by_text("You may read this, but not decide it.")).to_be_visible()
    route = "/v1" + page.url.removeprefix(broker.url)
    assert broker.client("other").post(route, json={"decision": "approve"}).status_code == 403
    assert broker.client("finance").get(route).status_code == 404


def test_the_agents_reason_is_read_in_every_format(start_each, provider):
    provider.script = [calls("write_file", {"path": "a", "content": "b"}, text="It is missing.", thinking="Hm.")]
    broker = start_each("p, *, call, tool/write_file, ask\n")
    approval = broker.client("lead").get(f"/v1/approvals/{submit(broker)['waiting']['approval_id']}").json()
    assert approval["agent_reason"] == "It is missing."
