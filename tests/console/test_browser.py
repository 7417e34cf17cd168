"""Each role's job in the console, in real Chromium."""

import base64
import csv
import json
import subprocess
from decimal import Decimal
from pathlib import Path

from playwright.sync_api import expect

from broker.identity import Caller
from broker.testing import calls, says
from tests.console.conftest import AXE
from tests.support import SUPPORT, events_of, eventually, file_of, items, ledger, need, refresh, submit, total

MARKUP = """"'></textarea></pre><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"""
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PLAYBOOK = (
    "---\ndescription: Sort it.\nfields:\n  ticket: {type: text}\n  plan: {options: [free, paid]}\n---\nSort it.\n"
)
expect.set_options(timeout=30_000)


def sign_in(page, broker, principal, path="/"):
    page.context.clear_cookies()
    page.goto(broker.url + path)
    page.get_by_label("API key").fill(broker.key(principal))
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()


def check(page):
    """Wide and light, then narrow and dark."""
    page.wait_for_load_state()
    page.evaluate(AXE.read_text())
    for width, scheme in ((390, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        found = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")["violations"]
        serious = [(v["id"], v["nodes"][0]["html"]) for v in found if v["impact"] in ("serious", "critical")]
        assert serious == [], (page.url, scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url


def download(page, name):
    if not page.get_by_role("link", name=name, exact=True).is_visible():
        page.get_by_text("Export", exact=True).click()
    with page.expect_download() as started:
        press(page, name, "link")
    return list(csv.DictReader(Path(started.value.path()).read_text("utf-8-sig").splitlines()))


def test_finance_drills_down_to_a_task_and_exports_the_same_totals(start, provider, page):
    provider.script = [says("ok", input_tokens=123_457, output_tokens=11)]
    rules = "g, seller, team:sales\np, team:sales, *, *, allow\np, role:finance, admin, budgets, allow\n"
    broker = start(rules, budgets={"support": {"for": "team:support", "limit_usd": 10}})
    for by in ("app", "app", "seller"):
        submit(broker, "A secret prompt.", by=by, labels={"project": by})
    sign_in(page, broker, "finance")
    expect(page.locator("#total")).to_have_text("$0.37")
    check(page)
    assert total(download(page, "This table, CSV")) == total(ledger(broker)) == Decimal("0.370536")
    assert total(download(page, "Ledger rows, CSV")) == Decimal("0.370536")
    page.keyboard.press("Escape")

    press(page, "Label", "link")
    press(page, "app", "link")
    expect(page.locator("#total")).to_have_text("$0.25")
    assert total(download(page, "Ledger rows, CSV")) == total(ledger(broker, label="project=app"))
    page.keyboard.press("Escape")
    for name in ("support", "loop", "fast"):
        press(page, name, "link")
    assert total(download(page, "This table, CSV")) == total(ledger(broker, team="support"))
    page.keyboard.press("Escape")
    assert "secret" not in page.content()
    page.get_by_role("link", name="task_").first.click()
    expect(page.locator("tfoot").get_by_text("$0.123512")).to_be_visible()
    assert "secret" not in page.content()
    check(page)

    press(page, "Outcomes", "link")
    expect(page.get_by_text("of 3 attempts", exact=True)).to_be_visible()
    check(page)
    press(page, "Budgets", "link")
    page.get_by_text("Top up").click()
    page.get_by_label("Amount in USD").fill("2.5")
    check(page)
    press(page, "Raise the limit")
    expect(page.get_by_text("of $12.50")).to_be_visible()


def test_a_developer_starts_watches_steers_and_follows_up_a_task(start, provider, page):
    provider.script = [
        calls("write_todos", {"todos": [{"text": "Ask first"}]}),
        calls("ask_user", {"question": "Which colour?"}),
        calls("write_file", {"path": "colour.txt", "content": "teal\n"}),
        says("It is teal."),
        calls("ask_user", {"question": "How much darker?"}),
    ]
    broker = start()
    broker.config_path.with_name("playbooks").mkdir()
    (broker.config_path.with_name("playbooks") / "triage.md").write_text(PLAYBOOK)
    broker.stop()
    broker.start()
    sign_in(page, broker, "app")
    expect(page.get_by_text("No tasks yet")).to_be_visible()
    press(page, "New task", "link")
    press(page, "triage", "link")
    page.get_by_label("Ticket").fill("Paint it.\nSoon.")
    page.get_by_label("Plan").select_option("paid")
    expect(page.locator("#route")).to_contain_text("Chosen")
    check(page)
    page.get_by_label("Cost limit").fill("-1")
    page.refusals += 1
    press(page, "Start the task")
    expect(page.get_by_role("alert")).to_contain_text("Cost limit")
    page.get_by_label("Cost limit").fill("0.5")
    press(page, "Start the task")

    expect(page.locator("#state")).to_contain_text("Which colour?")
    [task] = items(broker.client("app"), "/v1/tasks")
    assert events_of(broker, task)[0]["data"]["fields"] == {"ticket": "Paint it.\nSoon.", "plan": "paid"}
    check(page)
    page.get_by_label("Message to the agent").fill("Teal.")
    press(page, "Answer")
    expect(page.locator("#status")).to_contain_text("Succeeded")
    expect(page.locator(".diff .added")).to_contain_text("+teal")
    expect(page.locator("#timeline")).to_be_hidden()
    press(page, "Timeline", "heading")
    page.locator("summary", has_text="write_file").click()
    expect(page.locator("#timeline details[open]")).to_contain_text("p, team:support, call, *, allow")
    page.locator("summary", has_text="Model fast").last.click()
    expect(page.locator("#timeline details[open]").last).to_contain_text('"messages"')
    check(page)
    press(page, "Accept")
    expect(page.get_by_text("app accepted it.")).to_be_visible()

    page.get_by_label("Message to the agent").fill("Darker.")
    press(page, "Follow up")
    expect(page.locator("#state")).to_contain_text("How much darker?")
    provider.script = [calls("ask_user", {"question": "Is that all?"})]
    page.get_by_text("Edit todos").click()
    page.get_by_label("New todo").fill("Keep it matt")
    press(page, "Save todos")
    expect(page.locator("#todos .rows")).to_contain_text("Keep it matt")
    press(page, "Stop")
    expect(page.locator("#status")).to_contain_text("Cancelled")
    expect(page.locator("#state")).to_contain_text("Stopped by app.")

    press(page, "Tasks", "link")
    page.get_by_role("searchbox").fill("DARKER")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    check(page)


def test_an_open_page_follows_its_task_and_keeps_what_is_being_typed(start, provider, page):
    provider.script = [calls("write_file", {"path": "a.txt", "content": "a"}), says("Written.")]
    broker = start("p, *, call, tool/write_file, ask\n")
    task = submit(broker)
    sign_in(page, broker, "app", f"/tasks/{task['id']}")
    page.get_by_label("Message to the agent").fill("Half a thought")
    broker.client("lead").post(f"/v1/approvals/{task['waiting']['approval_id']}", json={"decision": "approve"})
    expect(page.locator("#output")).to_have_text("Written.")
    expect(page.locator("#timeline")).to_contain_text("Approved by lead")
    expect(page.locator("#workspace")).to_contain_text("+a")
    expect(page.get_by_label("Message to the agent")).to_have_value("Half a thought")


def test_an_approver_follows_a_link_and_clears_the_inbox(start, provider, page):
    provider.script = [calls("write_file", {"path": "a.txt", "content": "new\n"}), says("ok")]
    broker = start("p, *, call, tool/write_file, ask\n")
    first, second = (submit(broker, files={"a.txt": "old\n"}) for _ in range(2))
    sign_in(page, broker, "lead", f"/approvals/{first['waiting']['approval_id']}")
    expect(page.locator("#waiting")).to_have_text("2")
    expect(page.locator(".diff")).to_contain_text("-old\n+new")
    expect(page.locator("dl")).to_contain_text("tool/write_file, ask")
    press(page, "Approve")
    expect(page.locator("#waiting")).to_have_text("1")
    check(page)
    page.get_by_label("Reason").fill("Not today.")
    press(page, "Deny")
    expect(page.get_by_text("Nothing needs your approval")).to_be_visible()
    eventually(lambda: all(refresh(broker, task)["ended_at"] for task in (first, second)))
    assert [file_of(broker, task, "a.txt") for task in (first, second)] == ["new\n", "old\n"]
    assert events_of(broker, second, "approval.decided")[0]["data"]["reason"] == "Not today."


def test_an_admin_questions_the_policy_and_manages_keys_and_memory(start, provider, page):
    provider.script = [calls("remember", {"text": "It is red.", "reason": "It was asked."}), says("ok")]
    broker = start(schedules={"nightly": {"cron": "0 3 1 1 *", "principal": "app", "task": {"input": "x"}}})
    submit(broker)
    sign_in(page, broker, "admin", "/admin/policy")
    page.get_by_label("Who", exact=True).fill("finance")
    page.get_by_label("Object").fill("tool/shell")
    press(page, "Ask")
    expect(page.locator("#answer")).to_contain_text("Deny")
    draft = page.get_by_label("policy.csv")
    draft.fill(draft.input_value() + "p, app, call, tool/remember, deny\n")
    press(page, "Check this draft")
    expect(page.locator("#effect tbody")).to_contain_text("tool/remember")
    check(page)
    broker.policy_path.write_text("p, broken\n")
    eventually(lambda: broker.services.runtime_ref.reload_error)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("not in force")

    press(page, "Keys", "link")
    page.get_by_label("Principal", exact=True).fill("newcomer")
    press(page, "Make a key")
    headers = {"Authorization": f"Bearer {page.locator('#new-key').inner_text()}"}
    assert broker.client("app").get("/v1/me", headers=headers).json()["principal"] == "newcomer"
    check(page)
    page.get_by_role("row", name="newcomer").get_by_role("button", name="Revoke").click()
    expect(page.get_by_text("The key is revoked.")).to_be_visible()
    assert broker.client("app").get("/v1/me", headers=headers).status_code == 401

    shown = {"Executors": "Healthy", "Schedules": "nightly", "Notifications": "Nothing is", "Audit": "admin revoked"}
    for tab, text in (shown | {"Memory": "It is red."}).items():
        press(page, tab, "link")
        expect(page.locator("main")).to_contain_text(text)
        check(page)
    press(page, "Forget")
    expect(page.get_by_text("Nothing is remembered")).to_be_visible()
    press(page, "Sign out")
    expect(page.get_by_label("API key")).to_be_visible()
    check(page)


def test_an_operator_sees_that_the_nodes_differ(start, backend, page):
    shared = backend("cluster")
    broker, _ = start(**shared), start("p, app, read, metrics, allow\n", **shared)
    sign_in(page, broker, "admin", "/admin/executors")
    press(page, "Nodes", "link")
    expect(page.get_by_text("The nodes' configs differ")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="loop")).to_have_count(2)
    check(page)


def test_markup_stays_text_and_an_agents_file_never_runs(start, provider, page):
    name, html = "<img src=x onerror=alert(3)>#?.html", "<script>alert(4)</script>"
    provider.script = [
        calls("write_todos", {"todos": [{"text": MARKUP}]}),
        calls("remember", {"text": MARKUP, "reason": MARKUP}),
        calls("write_file", {"path": name, "content": html + MARKUP}),
        says(MARKUP),
    ]
    broker = start("p, *, call, tool/write_file, ask\n")
    task = submit(broker, MARKUP, labels={"note": MARKUP}, files={"a.svg": html})
    approval = f"/approvals/{task['waiting']['approval_id']}"
    broker.client("lead").post(f"/v1{approval}", json={"decision": "approve", "reason": MARKUP})
    eventually(lambda: refresh(broker, task)["ended_at"])
    with broker.run(broker.services.tasks.workspace(Caller("app"), task["id"])).open("shot.png", write=True) as file:
        file.write(base64.b64decode(PIXEL))

    here = f"/tasks/{task['id']}"
    sign_in(page, broker, "admin")
    for path in (approval, "/tasks", "/spend?by=label", "/admin/memory", f"{here}/steps/1", f"{here}/workspace", here):
        page.goto(broker.url + path)
        expect(page.locator("main")).to_contain_text("<img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}")
        assert page.locator("main script, main img:not(.shot)").count() == 0
    expect(page.get_by_alt_text("shot.png")).to_have_js_property("naturalWidth", 1)
    # On a page of its own, since the browser reports each script that it blocks as an error.
    viewer, alerts = page.context.new_page(), []
    viewer.on("dialog", lambda alert: alerts.append(alert.message) or alert.dismiss())
    for file_name in (name, "a.svg"):
        viewer.goto(broker.url + here)
        press(viewer, file_name, "link")
        expect(viewer.locator("h1")).to_have_text(file_name)
        viewer.wait_for_load_state()
        with viewer.expect_download() as started:
            press(viewer, "Download", "link")
        assert Path(started.value.path()).read_text().startswith(html)
    assert alerts == []


def test_single_sign_on_brings_the_groups_and_returns_to_the_page(start, page):
    need(None if (SUPPORT / "oidc" / "node_modules").exists() else "Run `npm ci` in tests/support/oidc.")
    broker = start()
    command = ["node", "browser_provider.js", f"{broker.url}/sign-in/callback"]
    with subprocess.Popen(command, cwd=SUPPORT / "oidc", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        issuer = next(line for line in process.stdout if line.startswith(b"http")).decode().strip()
        client = {"client_id": "console", "client_secret": "made up:+secret"}
        oidc = {"issuer": issuer, "audience": "urn:broker", "groups": {"Finance": "role:finance"}} | client
        broker.config_path.write_text(json.dumps(json.loads(broker.config_path.read_text()) | {"oidc": oidc}))
        eventually(lambda: broker.services.runtime.config.oidc)
        submit(broker)
        answers = []
        page.on("request", lambda request: "/callback?" in request.url and answers.append(request.url))
        page.goto(f"{broker.url}/spend?period=7d")
        press(page, "Continue with single sign-on", "link")
        page.locator("[name=login]").fill("alice")
        press(page, "Go on")
        expect(page.get_by_role("link", name="support")).to_be_visible()
        assert page.url == f"{broker.url}/spend?period=7d"
        expect(page.locator(".who")).to_contain_text("oidc:alice")
        assert page.evaluate("document.cookie") == ""

        page.context.clear_cookies()
        page.refusals += 1
        page.goto(answers[0])
        expect(page.get_by_role("alert")).to_contain_text("not started in this browser")
