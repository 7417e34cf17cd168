"""The console's guards and sums, over plain HTTP."""

import csv
import re
import signal
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import httpx2
import pytest

from broker import console
from broker.config.load import load_config
from broker.console.formats import money, unmasked
from broker.console.periods import Period
from broker.events import AgentEvent, ToolFinished, ToolRequested, ToolResult
from broker.journal import tasks
from broker.ledger import rows
from broker.ledger.rows import LedgerRow
from broker.store import write_once
from broker.testing import calls, says
from broker.util import clock
from tests.support import eventually, ledger, need_sandbox, new_session, refresh, sql, submit, total
from tests.support.agents import shell_agent
from tests.support.receiver import Receiver


def browser(broker, principal=None):
    client = httpx2.Client(base_url=broker.url, trust_env=False, timeout=60)
    if principal:
        assert client.post("/sign-in", data={"key": broker.key(principal)}).is_redirect
    return client


def token(client):
    return re.search(r'name="csrf" value="(\w+)"', client.get("/tasks").text)[1]


@pytest.fixture
def waiting(start, provider):
    """A broker, a task of `app` that waits for approval, and the method and address of each page about them."""
    provider.script = [calls("write_file", {"path": "a.txt", "content": "secret"}), says("ok")]
    broker = start("p, *, call, tool/write_file, ask\n", budgets={"all": {"for": "*", "limit_usd": 9}})
    task = submit(broker, "A secret.", files={"a.txt": "secret"})

    def filled(path):
        id = task["waiting"]["approval_id"] if "/approvals/" in path else task["id"]
        id = new_session(broker) if path.startswith("/sessions/") else id
        values = {"id": id, "seq": "3", "path": "a.txt", "name": "all", "number": "1", "service": "slack"}
        return re.sub(r"\{(\w+)(:\w+)?\}", lambda parameter: values[parameter[1]], path)

    return broker, task, [(page.method, filled(page.path)) for page in console.all_pages() if not page.public]


def test_only_the_ways_in_are_public():
    assert {page.path.split("/")[1] for page in console.all_pages() if page.public} == {"sign-in", "static"}


def test_no_page_opens_without_a_session_and_a_session_opens_no_api_route(waiting):
    broker, _, pages = waiting
    bearer = {"Authorization": f"Bearer {broker.key('admin')}"}
    for headers in ({}, bearer, {"Cookie": f"broker_session={broker.key('admin')}"}):
        with browser(broker) as stranger:
            for method, path in pages:
                reply = stranger.request(method, path, headers=headers)
                assert reply.status_code == 401 or reply.headers["location"].startswith("/sign-in?"), path
    assert browser(broker, "admin").get("/v1/tasks").status_code == 401


@pytest.mark.parametrize("principal", ["other", "finance"])
def test_no_page_shows_or_changes_anothers_task(waiting, principal):
    broker, task, pages = waiting
    client = browser(broker, principal)
    form = {"csrf": token(client), "text": "x", "status": "open", "decision": "approve", "accepted": "true"}
    form |= {"amount_usd": "1", "principal": "x", "file:a.csv": "", "name": "x", "for": "x", "limit_usd": "1"}
    for method, path in pages:
        if path not in ("/sign-out", "/budgets/all/requests"):
            reply = client.request(method, path, data=form if method == "POST" else None)
            assert "secret" not in reply.text and reply.status_code < 500, path
            if path.startswith(("/tasks/task_", "/approvals/apr_", "/admin/keys", "/admin/audit", "/budgets/")):
                assert reply.status_code in (403, 404), path
    assert refresh(broker, task)["status"] == "waiting"


def test_every_form_needs_its_token_and_our_own_page(waiting):
    broker, task, pages = waiting
    admin, others = browser(broker, "admin"), token(browser(broker, "admin"))
    own = token(admin)
    for path in (path for method, path in pages if method == "POST"):
        for csrf, headers in (
            ("", {}),
            (others, {}),
            (own, {"Sec-Fetch-Site": "same-site"}),
            (own, {"Origin": "https://elsewhere.example"}),
        ):
            assert admin.post(path, data={"csrf": csrf}, headers=headers).status_code == 403, path
    foreign = browser(broker).post("/sign-in", data={"key": broker.key("app")}, headers={"Origin": "null"})
    assert foreign.status_code == 403
    assert refresh(broker, task)["status"] == "waiting"


def test_a_session_outlives_a_restart_but_not_its_key_its_sign_out_or_its_time(broker, monkeypatch):
    app, lead, other = (browser(broker, name) for name in ("app", "lead", "other"))
    assert app.cookies["broker_session"] not in str(sql(broker, "SELECT * FROM sign_in_tokens"))
    broker.stop()
    broker.start()
    assert [client.get("/tasks").status_code for client in (app, lead, other)] == [200] * 3
    broker.client("admin").post(f"/v1/keys/{broker.client('app').get('/v1/me').json()['key_id']}/revoke")
    kept = {"Cookie": f"broker_session={lead.cookies['broker_session']}"}
    lead.post("/sign-out", data={"csrf": token(lead)})
    assert [app.get("/tasks").status_code, lead.get("/tasks", headers=kept).status_code] == [303, 303]
    later = clock.now_ms() + 13 * 3_600_000
    monkeypatch.setattr(clock, "now_ms", lambda: later)
    assert other.get("/tasks").status_code == 303


def test_the_cookie_is_guarded_and_sign_in_leads_to_no_other_site(start):
    broker = start(public_url="https://broker.example")
    for target in ("//elsewhere.example", "/\\elsewhere.example", "https://elsewhere.example", "/\t/x"):
        reply = browser(broker).post("/sign-in", data={"key": broker.key("app"), "next": target})
        assert reply.headers["location"] == "/"
    assert re.match(r"__Host-broker_session=\w+; HttpOnly; Path=/; SameSite=lax; Secure", reply.headers["set-cookie"])
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert "not valid" in browser(broker).post("/sign-in", data={"key": "hbk_wrong"}).text


@pytest.mark.parametrize(
    "address",
    [
        "/spend?first=2026-02-01&last=2026-01-01",
        "/spend?first=0001-01-01",
        "/spend?tz=Mars/Base",
        "/spend?by=tem",
        "/spend?by=label:a,day",
        "/spend?team=%00",
        "/spend/export?format=xls",
        "/tasks?status=late",
        "/tasks/x/steps/0",
        "/admin/policy?action=call&object=x&context={",
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(broker, address):
    reply = browser(broker, "admin").get(address)
    assert (reply.status_code, "data-problem" in reply.text) == (422, True)


def test_totals_take_in_more_rows_than_any_page_shows(broker):
    row = LedgerRow(clock.now_ms(), "model", "metered", "", "support", cost=1_000_000_001)
    many = [row._replace(principal=f"=person{n}") for n in range(1001)]
    write_once(load_config(broker.config_path), lambda db: [rows.append(db, row) for row in many])
    finance = browser(broker, "finance")
    shown = finance.get("/spend?by=principal&tz=Asia/Kolkata").text
    assert '"total">$1,001.00<' in shown and "801 more" in shown
    for path in ("/spend/table.csv", "/spend/export"):
        exported = list(csv.DictReader(finance.get(f"{path}?by=principal").content.decode("utf-8-sig").splitlines()))
        assert total(exported) == total(ledger(broker)) == Decimal("1001.000001001")
        assert exported[0]["principal"].startswith("'=")


def test_a_notification_links_to_its_approval(start):
    with Receiver() as slack:
        target = {"url": slack.url, "format": "slack"}
        broker = start("p, *, submit, *, ask\n", public_url="http://broker.example", notifications={"leads": target})
        submit(broker, "Please.")
        path = eventually(lambda: slack.messages)[0]["text"].partition("http://broker.example")[2]
    assert "Please." in browser(broker, "lead").get(path).text


def test_a_long_timeline_pages_back_and_shows_screenshots_and_children(broker):
    parent, child = submit(broker), submit(broker, "A part of it.")
    sql(broker, "UPDATE tasks SET parent_id = ? WHERE id = ? RETURNING id", parent["id"], child["id"])
    asked = ToolRequested("c", "browser.shot", {}, "allow", "r")
    result = ToolFinished("c", ToolResult("", artifacts=[".broker/a.png", "b.svg"]))
    added = [*[AgentEvent({"text": "Working."}, "agent.text")] * 400, asked, result]
    config = load_config(broker.config_path)
    write_once(config, lambda db: [tasks.annotate(db, parent["id"], event) for event in added])
    app = browser(broker, "app")
    shown = app.get(f"/tasks/{parent['id']}").text
    assert re.findall(r'class="shot" src="\S+/files/(\S+)"', shown) == [".broker/a.png", "b.svg"]
    assert "A part of it." in shown and "Started on loop" not in shown
    assert "Started on loop" in app.get(re.search(r'href="(\S+upto=\d+)"', shown)[1]).text


def test_an_erased_task_still_has_a_page(broker):
    task = submit(broker, "A secret.")
    broker.client("admin").post("/v1/erasures", json={"task": task["id"]}).raise_for_status()
    shown = browser(broker, "app").get(f"/tasks/{task['id']}").text
    assert "have been erased" in shown and "secret" not in shown


@pytest.mark.parametrize(
    ("query", "first", "last"),
    [
        ({"period": "month"}, date(2027, 2, 1), date(2027, 2, 28)),
        ({"period": "last-month"}, date(2027, 1, 1), date(2027, 1, 31)),
        ({"period": "7d"}, date(2027, 3, 17), date(2027, 3, 23)),
        ({"period": "7d", "tz": "Asia/Tokyo"}, date(2027, 3, 18), date(2027, 3, 24)),
        ({"first": "2026-10-01", "last": "2026-12-31"}, date(2026, 7, 1), date(2026, 9, 30)),
    ],
)
def test_the_period_before(monkeypatch, query, first, last):
    monkeypatch.setattr(clock, "now_ms", lambda: clock.to_ms(datetime(2027, 3, 30, 20, tzinfo=UTC)))
    before = Period.asked(query).before
    assert (before.first, before.last) == (first, last)


def test_figures_are_read_rightly():
    shown = [money(usd) for usd in ("0", "0.00001", "0.01234", "0.05", "1234.565", "-2")]
    assert shown == ["$0.00", "<$0.0001", "$0.0123", "$0.05", "$1,234.57", "\N{MINUS SIGN}$2.00"]
    assert unmasked("a\u202eb") == "a\\u202eb"


def test_the_demo_leaves_a_console_with_sample_history_and_sound_books():
    command = [sys.executable, "-m", "broker", "demo", "--console"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as demo:
        try:
            said = ""
            while "Ctrl-C" not in said:
                line = demo.stderr.readline()
                assert line, said
                said += line
            assert "succeeded (verified)" in said and "failed (check_failed)" in said
            link, key = re.search(r"http\S+link\S+", said)[0], re.search(r"hbk_\w+", said)[0]
            with httpx2.Client(base_url=link.split("/sign-in")[0], trust_env=False, follow_redirects=True) as client:
                code = link.split("code=")[1].split("&")[0]
                assert client.get("/spend", headers={"Cookie": f"broker_session={code}"}).url.path == "/sign-in"
                assert "research" in client.get(link).text
                assert client.get(link).status_code == 401
                assert all("sample data" in client.get(path).text for path in ("/budgets", "/outcomes", "/tasks"))
                assert "within 30 days" in client.get("/approvals").text
                assert client.get("/v1/ledger/verify", headers={"Authorization": f"Bearer {key}"}).json()["ok"]
        finally:
            demo.send_signal(signal.SIGTERM)
        assert demo.wait() == 0


def test_a_page_that_refreshes_itself_leaves_the_rate_limit_to_its_reader(start, monkeypatch):
    monkeypatch.setattr("broker.services.sign_ins.REFRESHES_PER_MINUTE", 4)
    frozen = clock.now_ms()
    monkeypatch.setattr(clock, "now_ms", lambda: frozen)
    broker = start(rate_limits={"people": {"for": "*", "each": "principal", "requests_per_minute": 3}})
    task, app = submit(broker), browser(broker, "app")
    live = [f"/tasks/{task['id']}?after=1", f"/tasks/{task['id']}/workspace", *["/approvals/count"] * 3]
    statuses = [app.get(path, headers={"Broker-Refresh": "1"}).status_code for path in (*live, *["/sessions"] * 3)]
    assert statuses == [200, 200, 200, 200, 429, 200, 200, 429]


def test_no_download_or_diff_shows_a_token_or_a_configured_secret(start):
    need_sandbox()
    agent = shell_agent('echo "$BROKER_TOKEN $NPM_TOKEN stays" > debug.log', env={"NPM_TOKEN": "made-up-npm-token"})
    broker = start(executors={"careless": agent | {"model": "fast"}})
    task, app = submit(broker), browser(broker, "app")
    shown = [broker.client("app").get(f"/v1/tasks/{task['id']}/{part}").text for part in ("files/debug.log", "patch")]
    shown += [app.get(f"/tasks/{task['id']}/{part}").text for part in ("files/debug.log", "patch", "workspace")]
    shown += [app.get(f"/tasks/{task['id']}/{part}/debug.log").text for part in ("view", "changes")]
    assert (task["outcome"], task["checks"][0]["kind"]) == ("rejected", "secret")
    for text in shown:
        assert "withheld" in text and "hbt_" not in text and "made-up" not in text


def test_a_withheld_patch_leaves_the_other_files_in_reach(start, provider):
    need_sandbox()
    broker = start(environments={"e": {"env": {"NPM_TOKEN": "made-up-npm-token"}}})
    provider.script = [calls("shell", {"command": "echo $NPM_TOKEN > .npmrc; echo 1 > fine.txt"}), says("ok")]
    task = submit(broker, workspace={"environment": "e"}, repairs=0)
    shown = browser(broker, "app").get(f"/tasks/{task['id']}/workspace").text
    assert "The patch is withheld" in shown and "/view/fine.txt" in shown and "made-up-npm-token" not in shown
