"""What the pages on spend, outcomes, schedules and executors say, over plain HTTP."""

import html
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from broker.config.load import load_config
from broker.console.periods import Period
from broker.ledger import rows
from broker.ledger.rows import LedgerRow
from broker.store import write_once
from broker.testing import calls, fails, says
from broker.util import clock
from broker.util.money import NANO
from tests.cli.test_cli import broker_command
from tests.console.test_console import browser
from tests.support import OPEN_POLICY, PRICE, ended, eventually, items, ledger, sql, submit, total


def text(reply):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", reply.text)).split())


def book(broker, *charges):
    row = LedgerRow(clock.now_ms(), "model", "metered", "app", "")
    write_once(load_config(broker.config_path), lambda db: [rows.append(db, row._replace(**c)) for c in charges])


@pytest.fixture
def january_4(monkeypatch):
    monkeypatch.setattr(clock, "now_ms", lambda: clock.to_ms(datetime(2027, 1, 4, 12, tzinfo=UTC)))


def test_a_month_seen_on_the_4th_is_averaged_over_4_days_and_compared_with_4(january_4, start):
    broker = start(budgets={"all": {"for": "*", "limit_usd": 500, "timezone": "Europe/Berlin"}})
    book(broker, {"cost": 40 * NANO})
    finance, days = browser(broker, "finance"), {"first": "2027-01-01", "last": "2027-01-31"}
    assert "Daily average $10.00 over 4 days so far" in text(finance.get("/spend", params=days))
    assert (Period.asked(days).before.first, Period.asked(days).before.last) == (date(2026, 12, 1), date(2026, 12, 4))
    assert "renews on 1 February 2027" in text(finance.get("/budgets"))


def test_shares_add_up_beside_a_credit_and_the_table_has_a_total(broker):
    book(broker, *({"team": team, "cost": usd * NANO} for team, usd in (("a", 50), ("b", 30), ("c", 20), ("", -60))))
    shown = browser(broker, "finance").get("/spend")
    assert re.findall(r"<span>(\d+%|credit)</span>", shown.text) == ["50%", "30%", "20%", "credit"]
    assert "Total $40.00" in text(shown) and "Shares are of $100.00" in text(shown)


def test_the_tasks_tab_adds_up_to_the_total(broker, provider):
    provider.script = [says("ok", input_tokens=500_000, output_tokens=0)]
    submit(broker)
    book(broker, {"cost": 2 * NANO})
    shown = text(browser(broker, "finance").get("/spend?by=task"))
    assert "1 $0.50 Other tasks, and charges that belong to no task 1 $2.00 Total 2 $2.50" in shown


def test_drilling_into_a_label_takes_its_value_whole(broker):
    for labels in ({"note": "a, b=c"}, {"note": "a", "b": "c"}, {"note": "a, b=c", "x": "1"}):
        submit(broker, labels=labels)
    wanted = [row for row in ledger(broker) if row["labels"]["note"] == "a, b=c"]
    assert ledger(broker, **{"label:note": "a, b=c"}) == wanted
    finance = browser(broker, "finance")
    link = html.unescape(re.search(r'href="([^"]+)">a, b=c<', finance.get("/spend?by=label:note").text)[1])
    assert "Label note: a, b=c" in text(finance.get(link))
    exported = finance.get(link.replace("/spend", "/spend/export") + "&format=jsonl").text.splitlines()
    assert len(exported) == len(wanted) and total(wanted) > 0


def test_outcomes_name_the_cheapest_model_of_a_kind_once_it_has_enough_attempts(start):
    prices = {"dear": 10, "cheap": 2, "lucky": 1}
    broker = start(
        models={name: {"provider": "scripted", "price": PRICE | {"input": usd}} for name, usd in prices.items()},
        executors={f"on-{name}": {"adapter": "loop", "model": name} for name in prices},
    )
    for name in ("lucky", *["dear", "cheap"] * 5):
        submit(broker, executor=f"on-{name}")
    report = items(broker.client("finance"), "/v1/outcomes", by="kind,model")
    assert [row["model"] for row in report if row["cheapest"]] == ["cheap"]
    shown = text(browser(broker, "finance").get("/outcomes?by=model"))
    assert "cheap is cheapest" in shown and "Next is dear" in shown


def test_admin_tasks_sees_why_a_schedule_and_an_executor_fail_also_after_a_restart(start, provider):
    provider.script = [fails(400, "The model is retired.")]
    schedule = {"cron": "0 3 1 1 *", "principal": "app", "task": {"input": "x"}}
    broker = start("p, ops, admin, tasks, allow\n", schedules={"yearly": schedule})
    ops = broker.client("ops")
    eventually(lambda: sql(broker, "UPDATE schedule_ticks SET last_ms = 0, timing_ms = 0 RETURNING name"))
    [failed] = eventually(lambda: [s for s in items(ops, "/v1/schedules") if s["last_status"] == "failed"])
    assert "The model is retired." in failed["last_error"]
    last = [submit(broker) for _ in range(2)][-1]
    broker.stop()
    broker.start()
    [executor] = items(ops, "/v1/executors")
    assert (executor["health"], executor["failures"], executor["last_failed_task_id"]) == ("unhealthy", 3, last["id"])
    for page in ("schedules", "executors"):
        assert re.search(
            r"\d\d:\d\d:\d\d UTC.*The model is retired", text(browser(broker, "ops").get(f"/admin/{page}"))
        )
    assert items(broker.client("other"), "/v1/executors")[0]["last_error"] is None
    ops.post("/v1/erasures", json={"task": last["id"]}).raise_for_status()
    assert items(ops, "/v1/executors")[0]["last_error"] is None
    provider.script = [says("ok")]
    submit(broker)
    assert [(each["health"], each["failures"]) for each in items(ops, "/v1/executors")] == [("healthy", 0)]


def test_opening_new_task_without_the_right_leaves_no_audit_row(broker):
    assert "No policy rule allows finance to submit" in text(browser(broker, "finance").get("/tasks/new"))
    assert items(broker.client("admin"), "/v1/audit", effect="deny") == []


def test_a_mistyped_address_gives_a_person_a_page_and_a_program_json(broker):
    app = browser(broker, "app")
    page = app.get("/bugdets", headers={"Accept": "text/html,*/*;q=0.8"})
    assert (page.status_code, "There is no page at /bugdets." in text(page)) == (404, True)
    assert app.get("/bugdets").json()["code"] == "no_such_route"


@pytest.mark.parametrize(
    ("path", "heading", "mistake"),
    [
        ("/tasks?label=atlas", "Tasks", "label: write KEY=VALUE"),
        ("/tasks?first=2027-02-01&last=2027-01-01", "Tasks", "The last day must be on or after the first."),
        ("/tasks?status=done", "Tasks", "status: it must be"),
        ("/outcomes?kind=a+b", "Outcomes", "kind: use letters, digits"),
    ],
)
def test_a_mistake_in_a_filter_stays_on_the_form(broker, path, heading, mistake):
    reply = browser(broker, "admin").get(path)
    assert (reply.status_code, re.findall("<h1>(.*?)</h1>", reply.text)) == (422, [heading])
    assert mistake in text(reply)


def test_tasks_are_searched_by_the_days_of_the_chosen_time_zone(broker):
    task, admin = submit(broker), browser(broker, "admin")
    # These are 26 hours apart, so they never have the same date.
    zones = ("Etc/GMT-14", "Etc/GMT+12")
    day = str(datetime.fromisoformat(task["created_at"]).astimezone(ZoneInfo(zones[0])).date())
    for zone, is_found in zip(zones, (True, False), strict=True):
        admin.cookies.set("broker_time_zone", zone)
        assert (task["id"] in admin.get("/tasks", params={"first": day, "last": day}).text) == is_found


def test_the_export_by_task_adds_up_to_the_total(broker, monkeypatch):
    monkeypatch.setattr("broker.console.pages.spend.MAX_TASKS", 1)
    costs = [submit(broker)["cost_usd"] for _ in range(3)]
    lines = browser(broker, "admin").get("/spend/table.csv?by=task").text.splitlines()[1:]
    assert [line.startswith("Others,") for line in lines] == [False, True]
    assert sum(Decimal(line.rpartition(",")[2]) for line in lines) == sum(map(Decimal, costs))


def test_an_audit_export_of_several_pages_has_each_entry_once(broker, monkeypatch):
    monkeypatch.setattr("broker.util.table_export.PAGE_ROWS", 2)
    submit(broker)
    lines = broker.client("admin").get("/v1/audit/export?format=csv").text.splitlines()[1:]
    stored = sql(broker, "SELECT seq FROM audit ORDER BY seq")
    assert len(lines) > 4
    assert [int(line.partition(",")[0]) for line in lines] == [row["seq"] for row in stored]


def test_every_top_up_of_the_window_can_be_undone(start):
    broker = start(budgets={"all": {"for": "*", "limit_usd": 5}})
    for amount in (*[1] * 7, "0.0000000001"):
        broker.client("admin").post("/v1/budgets/all/top-ups", json={"amount_usd": amount})
    assert browser(broker, "admin").get("/budgets").text.count(">Undo<") == 7


def test_a_budget_at_risk_comes_before_a_fuller_one_that_is_on_track(start, monkeypatch):
    monkeypatch.setattr("broker.ledger.balances.forecast", lambda spent, *window: spent * 10)
    broker = start(budgets={"full": {"for": "*", "limit_usd": 2, "per": "total"}, "fast": {"for": "*", "limit_usd": 5}})
    submit(broker)
    sql(broker, f"UPDATE balances SET spent = {NANO} WHERE budget IN ('full', 'fast')")
    assert re.findall("<h2>(.*?)</h2>", browser(broker, "admin").get("/budgets").text) == ["fast", "full"]


@pytest.mark.parametrize("mistake", ["by=taem", "basis=guessed", "label=project", "by=label:", "label:a b=c"])
def test_a_mistake_in_the_spend_pages_address_is_told_on_the_page(broker, mistake):
    book(broker, {"team": "a", "cost": 2 * NANO}, {"team": "b", "cost": NANO})
    shown = browser(broker, "finance").get(f"/spend?team=a&{mistake}")
    assert shown.status_code == 422 and "Total spend $2.00" in text(shown)
    assert mistake[:2] in re.search(r'role="alert".*?>(.*?)</', shown.text, re.DOTALL)[1]


def test_a_forecast_is_in_cents(january_4, start):
    broker = start(budgets={"all": {"for": "*", "limit_usd": 500}})
    submit(broker)
    [budget] = items(broker.client("admin"), "/v1/budgets")
    assert re.fullmatch(r"\d+\.\d\d", budget["forecast_usd"])
    assert Decimal(budget["forecast_usd"]) > Decimal(budget["spent_usd"]) > 0


def test_invoice_adjustments_are_named_and_told_from_the_spend_of_no_team(broker):
    def rows_by_team():
        printed = broker_command("spend", env={"BROKER_URL": broker.url, "BROKER_KEY": broker.key("finance")}).stdout
        return {line.partition("  ")[0]: line.split()[-2] for line in printed.splitlines()[1:]}

    book(broker, {"team": "a", "cost": 5 * NANO}, {"type": "adjustment", "principal": "", "cost": 2 * NANO})
    assert rows_by_team() == {"a": "5.00", "(invoice adjustments)": "2.00"}
    assert "Invoice adjustments $2.00" in text(browser(broker, "finance").get("/spend"))
    book(broker, {"cost": NANO})
    assert rows_by_team() == {"a": "5.00", "(invoice adjustments)": "2.00", "(none)": "1.00"}
    assert "No team with $2.00 of invoice adjustments $3.00" in text(browser(broker, "finance").get("/spend"))


@pytest.mark.parametrize(
    ("answer", "ending"), [("approve", "had the approval, and went on to"), ("deny", "did not get the approval")]
)
def test_the_audit_says_once_that_a_call_needed_approval_and_then_what_came_of_it(start, provider, answer, ending):
    provider.script = [calls("write_file", {"path": "a", "content": "b"}), says("ok")]
    broker = start(OPEN_POLICY + "p, app, call, tool/write_file, ask\n")
    task, admin = submit(broker, wait=0, files={"x": ""}), broker.client("admin")
    [approval] = eventually(lambda: items(admin, "/v1/approvals"))
    admin.post(f"/v1/approvals/{approval['id']}", json={"decision": answer}).raise_for_status()
    ended(broker, task)
    last, first = [row["summary"] for row in items(admin, "/v1/audit", effect="ask")]
    assert first == "app needed approval to call the tool write_file." and ending in last
