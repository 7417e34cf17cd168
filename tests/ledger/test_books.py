import csv
import io
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from broker.cli.invoice import Layout, read_invoice
from broker.errors import SetupError
from broker.ledger import costliest, exports, holds
from broker.ledger.budgets import task_account
from broker.ledger.rows import LedgerRow
from broker.testing import calls, says
from broker.util import clock
from tests.cli.test_cli import broker_command
from tests.support import (
    SUPPORT,
    assert_nothing_held,
    billed,
    ended,
    eventually,
    items,
    ledger,
    refresh,
    sql,
    submit,
    total,
)

DOLLAR = 10**9
ONE_CENT = says("ok", input_tokens=100, output_tokens=1980)


def ms(text):
    return clock.to_ms(datetime.fromisoformat(text))


def book(broker, *rows):
    async def write():
        for row in rows:
            written = broker.services.store.write(holds.charge, [task_account(row.task_id, 0)] * bool(row.task_id), row)
        await written

    broker.run(write())


def spent(at="2027-01-15T12:00Z", usd=1, principal="app", team="support", basis="metered", **columns):
    columns = {"model": "fast", "provider": "scripted"} | columns
    return LedgerRow(ms(at), "model", basis, principal, team, cost=int(usd * DOLLAR), **columns)


def chat(broker, by="app", headers=None, **body):
    body = {"model": "fast", "messages": [{"role": "user", "content": "Hello"}], **body}
    return broker.client(by).post("/llm/v1/chat/completions", json=body, headers=headers)


def report(broker, reader="finance", **query):
    reply = broker.client(reader).get("/v1/spend", params=query)
    assert reply.status_code == 200, reply.text
    return [(*(row[name] for name in query["by"].split(",")), row["cost_usd"]) for row in reply.json()["items"]]


def command(broker, *args, by="admin"):
    return broker_command(
        *args, cwd=broker.log_path.parent, env={"BROKER_URL": broker.url, "BROKER_KEY": broker.key(by)}
    )


def test_fifty_tasks_use_up_a_budget_without_passing_it_and_a_top_up_finishes_them(start, provider):
    provider.script = [*(calls("search_files", {"text": t}, output_tokens=1980, delay_s=0.02) for t in "ab"), ONE_CENT]
    broker = start(budgets={"support": {"for": "team:support", "limit_usd": 1}})
    broker.client("app")
    with ThreadPoolExecutor(50) as pool:
        tasks = list(pool.map(lambda _: submit(broker, wait=0), range(50)))
    states = lambda: {(t["status"], t["waiting_for"]) for t in (refresh(broker, task) for task in tasks)}  # noqa: E731
    eventually(lambda: states() <= {("waiting", "budget"), ("succeeded", None)})
    assert ("waiting", "budget") in states()
    assert Decimal("0.90") <= billed(provider) <= 1
    assert broker.client("finance").post("/v1/budgets/support/top-ups", json={"amount_usd": 1}).status_code == 403
    raised = broker.client("admin").post("/v1/budgets/support/top-ups", json={"amount_usd": "1", "reason": "launch"})
    assert raised.json()["limit_usd"] == "2.00"
    assert {ended(broker, task)["status"] for task in tasks} == {"succeeded"}
    [budget] = items(broker.client("finance"), "/v1/budgets")
    assert Decimal(budget["spent_usd"]) == total(ledger(broker)) == billed(provider)
    [audited] = sql(broker, "SELECT principal, detail FROM audit WHERE action = 'top_up'")
    assert (audited["principal"], json.loads(audited["detail"])["reason"]) == ("admin", "launch")
    assert_nothing_held(broker)


def test_a_new_persons_first_burst_meets_their_share(start, provider):
    provider.script = [says("ok", output_tokens=200, delay_s=0.1)]
    broker = start(budgets={"people": {"for": "*", "each": "principal", "limit_usd": 0.0025}})
    broker.client("app")
    with ThreadPoolExecutor(8) as pool:
        statuses = sorted(pool.map(lambda _: chat(broker, max_tokens=200).status_code, range(8)))
    assert statuses == [200] + [402] * 7
    assert [b["principal"] for b in items(broker.client("finance"), "/v1/budgets")] == ["app"]
    assert chat(broker, "other", max_tokens=200).status_code == 200
    assert [b["principal"] for b in items(broker.client("other"), "/v1/budgets")] == ["other"]
    top_up = lambda **body: broker.client("admin").post("/v1/budgets/people/top-ups", json=body)  # noqa: E731
    assert top_up(amount_usd=1).status_code == top_up(amount_usd=-1, principal="app").status_code == 422
    assert top_up(amount_usd=1, principal="app").status_code == 201
    assert chat(broker).status_code == 200


@pytest.mark.parametrize(
    ("per", "zone", "used", "turn"),
    [
        ("day", "Asia/Tokyo", "2027-03-10T01:00Z", "2027-03-10T15:00Z"),
        ("day", "Europe/Berlin", "2027-03-27T23:30Z", "2027-03-28T22:00Z"),
        ("month", "UTC", "2027-03-10T12:00Z", "2027-04-01T00:00Z"),
    ],
)
def test_a_window_turns_at_local_midnight(start, provider, monkeypatch, per, zone, used, turn):
    provider.script = [ONE_CENT]
    monkeypatch.setattr(clock, "now_ms", lambda: ms(used))
    broker = start(budgets={"all": {"for": "*", "limit_usd": 0.011, "per": per, "timezone": zone}})
    assert chat(broker).status_code == 200
    monkeypatch.setattr(clock, "now_ms", lambda: ms(turn) - 1000)
    assert chat(broker).status_code == 402
    monkeypatch.setattr(clock, "now_ms", lambda: ms(turn))
    assert chat(broker).status_code == 200


def test_a_new_budget_starts_from_what_was_spent_and_forecasts(start, provider, monkeypatch):
    provider.script = [ONE_CENT]
    monkeypatch.setattr(clock, "now_ms", lambda: ms("2027-04-11T00:00Z"))
    broker = start()
    chat(broker, headers={"Broker-Labels": "project=x, env=ci"})
    chat(broker)
    broker.stop()
    budgets = {"team": {"for": "team:support", "limit_usd": 0.04}, "x": {"for": "label:project=x", "limit_usd": 0.01}}
    broker.config_path.write_text(json.dumps(json.loads(broker.config_path.read_text()) | {"budgets": budgets}))
    broker.start()
    assert chat(broker, headers={"Broker-Labels": "project=x"}).status_code == 402
    assert chat(broker, headers={"Broker-Labels": "project"}).status_code == 400
    team, label = json.loads(command(broker, "budgets", "--json").stdout)
    assert (team["spent_usd"], team["forecast_usd"], team["runs_out_at"][:10]) == ("0.02", "0.06", "2027-04-21")
    assert (label["for"], label["spent_usd"]) == ("label:project=x", "0.01")
    assert "1.01" in command(broker, "budgets", "top-up", "x", "1").stdout


def test_a_spent_budget_stops_every_door_but_not_a_free_model(start, provider):
    priced = {"provider": "scripted", "price": {"input": 1, "output": 5}}
    broker = start(
        models={"fast": priced, "free": priced | {"price": {"input": 0, "output": 0}}},
        executors={"loop": {"adapter": "loop", "model": "fast"}, "local": {"adapter": "loop", "model": "free"}},
        budgets={"all": {"for": "*", "limit_usd": 0}},
    )
    assert chat(broker).status_code == 402
    assert broker.client("app").post("/v1/tasks", json={"input": "x", "executor": "loop"}).status_code == 402
    assert provider.asked == []
    assert submit(broker, executor="local")["status"] == "succeeded"


def test_a_misspelt_budget_key_is_named(start, broker):
    with pytest.raises(SetupError, match=r"budgets\.all\.pre"):
        start(budgets={"all": {"for": "*", "limit_usd": 1, "pre": "day"}})
    for subject in ("team:*", "label:project"):
        with pytest.raises(SetupError, match=r"budgets\.all\.for"):
            start(budgets={"all": {"for": subject, "limit_usd": 1}})
    assert "max_cost" in broker.client("app").post("/v1/tasks", json={"input": "x", "limits": {"max_cost": 1}}).text


def test_a_priced_tool_is_charged_only_when_let_through_and_within_the_limit(start, provider):
    provider.script = lambda asked: calls("search_files" if asked.step else "write_file", {"text": str(asked.step)})
    broker = start(tool_prices={"*_file*": 0.3}, cost_centres={"support": "0042"})
    task = submit(broker)
    assert task["stop_reason"] == "max_cost"
    charged = [(row["tool"], row["basis"], row["cost_usd"], row["cost_centre"]) for row in ledger(broker, "tool")]
    assert charged == [("search_files", "flat", "0.30", "0042")] * 3
    assert Decimal(task["cost_usd"]) == billed(provider) + Decimal("0.9")
    assert_nothing_held(broker)


def test_a_reply_that_comes_after_its_hold_was_given_up_corrects_the_estimate(broker, provider):
    provider.script = [says("late", wait_for=(release := threading.Event()))]
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(chat, broker)
        eventually(lambda: provider.asked)
        sql(broker, "UPDATE holds SET expires_ms = 0")
        eventually(lambda: ledger(broker))
        release.set()
        assert calling.result().status_code == 200
    totals = broker.client("app").get("/v1/spend").json()["total"]
    assert Decimal(totals["cost_usd"]) == Decimal(totals["metered_usd"]) == billed(provider)
    assert (totals["estimated_usd"], totals["output_tokens"]) == ("0.00", 20)


def test_spend_splits_and_filters_in_a_time_zone_within_what_the_reader_may_see(broker):
    book(
        broker,
        spent("2027-01-31T23:30Z", 1, labels='{"project":"x"}'),
        spent("2027-01-31T22:30Z", 2, "other", labels='{"note":"\\"project\\":\\"x\\"","project":"X"}'),
        spent("2027-02-01T10:00Z", 4, "cy", "sales", "flat"),
    )
    assert report(broker, by="month") == [("2027-01", "3.00"), ("2027-02", "4.00")]
    assert report(broker, by="day,team", tz="Europe/Berlin", **{"from": "2027-02"}) == [
        ("2027-02-01", "sales", "4.00"),
        ("2027-02-01", "support", "1.00"),
    ]
    assert report(broker, by="label:project") == [(None, "4.00"), ("X", "2.00"), ("x", "1.00")]
    assert (
        report(broker, by="principal", label="project=x") == report(broker, "app", by="principal") == [("app", "1.00")]
    )
    assert "Total $7.00: $3.00 metered, $0.00 reported, $4.00 flat" in command(broker, "spend").stderr
    for bad in (
        {"by": "taem"},
        {"tz": "Mars/Base"},
        {"tz": "Europe"},
        {"from": "2027-02", "to": "2027-01"},
        {"to": "2027"},
    ):
        assert broker.client("finance").get("/v1/spend", params=bad).status_code == 422


@pytest.mark.parametrize("tried", [4, 4000])
def test_the_costliest_tasks_are_ranked_by_the_part_that_is_picked(broker, monkeypatch, tried):
    monkeypatch.setattr(costliest, "MAX_TASKS_TRIED", tried)
    monkeypatch.setattr(costliest, "TASKS_AT_A_TIME", 2)
    ids = [submit(broker)["id"] for _ in range(8)]
    book(broker, *(spent(usd=10 * n, task_id=id) for n, id in enumerate(ids, 1)))
    book(broker, *(spent(usd=9 - n, task_id=id, model="slow") for n, id in enumerate(ids, 1)))
    top = lambda **query: items(broker.client("finance"), "/v1/spend/tasks", limit=2, **query)  # noqa: E731
    assert [(t["task_id"], t["cost_usd"]) for t in top()] == [(ids[7], "81.0002"), (ids[6], "72.0002")]
    assert [(t["task_id"], t["cost_usd"]) for t in top(model="slow")] == [(ids[0], "8.00"), (ids[1], "7.00")]
    book(broker, spent(usd=0.5, principal="other", task_id=(cheap := submit(broker, by="other")["id"])))
    assert [task["task_id"] for task in items(broker.client("other"), "/v1/spend/tasks")] == [cheap]
    assert items(broker.client("lead"), "/v1/spend/tasks") == []


def test_report_ledger_and_every_export_agree_past_one_page(broker, tmp_path):
    book(broker, *[spent()] * exports.PAGE, spent(principal="=SUM(A1)", team="Zoë", usd=-1.5))
    chat(broker)
    finance, expected = broker.client("finance"), Decimal("998.5002")
    text = lambda **query: finance.get("/v1/ledger/export", params=query).content.decode("utf-8-sig")  # noqa: E731
    table = list(csv.DictReader(io.StringIO(text())))
    assert total(table) == total(map(json.loads, text(format="jsonl").splitlines())) == expected
    assert total(ledger(broker, limit=1000)) == total(items(finance, "/v1/spend")) == expected
    focus = list(csv.DictReader(io.StringIO(text(format="focus"))))
    assert sum(Decimal(line["BilledCost"]) for line in focus) == expected
    assert {(line["x_Meter"], line["ConsumedQuantity"]) for line in focus} >= {("input", "100.0"), ("output", "20.0")}
    options = ("--where", "team=team:Zoë", "--tz", "Asia/Tokyo", "--delimiter", "semicolon")
    command(broker, "export", "-o", tmp_path / "out.csv", *options)
    saved = (tmp_path / "out.csv").read_bytes().decode()
    assert saved.startswith("\ufeffseq;")
    assert ";2027-01-15 21:00:00;model;metered;-1,50;'=SUM(A1);Zoë;" in saved
    assert len(broker.client("other").get("/v1/ledger/export").text.splitlines()) == 1


def test_an_invoice_is_reconciled_and_adjusted_once(broker, tmp_path):
    book(broker, spent("2027-01-15T12:00Z", 10), spent("2027-01-16T12:00Z", 5), spent(provider="another"))
    invoice = tmp_path / "invoice.csv"
    invoice.write_text(
        'Date,Line item,Netto\n2027-01-15,"scripted-1-2026-08-07, input",6\n2027-01-15,"Scripted 1, output",4.004\n'
        "2027-01-16,scripted-1,4.50\n2027-01-16,embeddings,2\n"
    )
    assert "--cost-column" in command(broker, "ledger", "reconcile", invoice).stderr
    options = ("ledger", "reconcile", invoice, "--cost-column", "netto", "--json")
    assert "admin budgets" in command(broker, *options, "--adjust", by="finance").stderr
    found = json.loads(command(broker, *options, "--adjust").stdout)["items"]
    assert [(item["model"], item["variance_usd"], item["status"]) for item in found] == [
        ("scripted-1", "0.004", "ok"),
        ("embeddings", "2.00", "adjusted"),
        ("scripted-1", "-0.50", "adjusted"),
    ]
    assert {item["status"] for item in json.loads(command(broker, *options, "--adjust").stdout)["items"]} == {"ok"}
    assert report(broker, by="model", type="adjustment") == [("embeddings", "2.00"), ("fast", "-0.50")]


@pytest.mark.parametrize(
    "text",
    [
        "date,model,cost\n2027-01-13,m,1234.5\n2027-01-02,m,-0.25\n",
        "\ufeffMay\r\n\r\nDATE;Model;Cost ($)\r\n13.01.2027;m;1.234,50\r\n;\r\n02.01.27;m;-0,25\r\nTotal;;1234,25\r\n",
        'Day, Model, Amount\n1/13/2027, m, "$1,234.50"\n1/2/2027, m, ($0.25)\n,,1234.25\nExported by finance\n',
        'date,model,cost\n13 Jan 2027 00:00:00,m,1234.5\n"Jan 2, 2027, 9:30 PM",m,-0.25\n',
        "project,date,model,cost\nTotal Rewards,2027-01-13,m,1234.5\nSubtotal,2027-01-13,,1234.5\nb,2027-01-02,m,-.25",
        "start_time\tline_item\tamount_value\n1799798400\tm\t1.2345E3\n1798848000\tm\t-.25\n\t\t\nUnaudited\t\t\n",
    ],
)
def test_an_invoice_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "invoice.csv").write_bytes(text.encode())
    lines = read_invoice(tmp_path / "invoice.csv", Layout())
    assert [(line["day"], line["model"], Decimal(line["cost_usd"])) for line in lines] == [
        ("2027-01-13", "m", Decimal("1234.5")),
        ("2027-01-02", "m", Decimal("-0.25")),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("01/02/2027,m,1", "line 2.*--dates"),
        ('2027-01-02,m,"1,234"', "line 2.*--decimal"),
        ("2027-01-02,m,1,234.50", "line 2 has more cells"),
        ("2027-01-02,m,€5", "line 2.*US dollars"),
        ("2027-01-02,m,1\n,m,2", "line 3.*not a date"),
        ("2027-01-02,m,", "line 2.*not an amount"),
    ],
)
def test_an_unclear_invoice_is_refused_with_its_line(tmp_path, rows, message):
    (tmp_path / "invoice.csv").write_text(f"date,model,cost\n{rows}\n")
    with pytest.raises(SetupError, match=message):
        read_invoice(tmp_path / "invoice.csv", Layout())


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("UPDATE audit SET facts = '{}'", None),
        ("UPDATE ledger SET cost = 0 WHERE seq >= 2", "Row 2 of ledger has been changed"),
        ("UPDATE audit SET effect = 'deny' WHERE seq = 3", "Row 3 of audit has been changed"),
        ("DELETE FROM ledger WHERE seq = 2", "Row 2 is missing"),
        ("DELETE FROM audit WHERE seq = (SELECT seq FROM chain_head)", "and those after it are missing"),
        ("UPDATE rollups SET cost = 1 WHERE grain = 'month'", "total for the month from 2026-11-01"),
        ("DELETE FROM rollups WHERE grain = 'hour' AND labelled = 1", "total for the hour from 2026-12-15T12"),
        ("UPDATE rollups SET start_ms = start_ms - 86400000 WHERE grain = 'day'", "total for the day from 2026-11-14"),
    ],
)
def test_verify_names_the_first_bad_row(broker, change, problem):
    book(broker, spent("2026-11-15T12:00Z"), spent("2026-12-15T12:00Z", labels='{"a":"b"}'))
    submit(broker)
    finance = broker.client("finance")
    sql(broker, change)
    result = finance.get("/v1/ledger/verify").json()
    assert problem in result["fault"]["problem"] if problem else result["ok"]
    assert broker.client("app").get("/v1/ledger/verify").status_code == 403


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("UPDATE balances SET spent = 0 WHERE budget = 'all'", "Budget 'all' shows $0.00 spent"),
        ("DELETE FROM balances WHERE budget = 'each'", "Budget 'each' for 'app' shows $0.00 spent"),
        ("UPDATE balances SET held = 1000000000 WHERE budget = 'all'", "Budget 'all' shows $1.00 held"),
        ("UPDATE balances SET spent = 1000000000 WHERE budget IS NULL", "shows $1.00 spent"),
        ("UPDATE balances SET held = 1000000000 WHERE budget IS NULL", "shows $1.00 held"),
    ],
)
def test_verify_names_a_balance_that_is_not_the_sum_of_its_rows(start, change, problem):
    terms = {"for": "*", "limit_usd": 50}
    broker = start(budgets={"all": terms, "each": terms | {"each": "principal"}})
    submit(broker)
    finance = broker.client("finance")
    assert finance.get("/v1/ledger/verify").json()["ok"]
    sql(broker, change)
    assert problem in finance.get("/v1/ledger/verify").json()["fault"]["problem"]


def test_a_balance_that_an_earlier_release_left_short_is_counted_anew(start):
    broker = start(budgets={"all": {"for": "*", "limit_usd": 50}})
    cost = submit(broker)["cost_usd"]
    broker.stop()
    sql(broker, "UPDATE balances SET spent = 0 WHERE budget = 'all'")
    sql(broker, "UPDATE budget_terms SET limit_usd = NULL")
    broker.start()
    assert broker.client("admin").get("/v1/budgets").json()["items"][0]["spent_usd"] == cost


def test_an_earlier_head_shows_a_chain_that_was_rewritten_whole(start, tmp_path):
    honest, rewritten = start(), start()
    submit(honest), submit(rewritten), submit(rewritten)
    (tmp_path / "head").write_text(command(honest, "ledger", "head").stdout)
    submit(honest)
    assert command(honest, "ledger", "verify", "--head", tmp_path / "head").returncode == 0
    checked = command(rewritten, "ledger", "verify", "--head", tmp_path / "head")
    assert (checked.returncode, "rewritten" in checked.stdout) == (1, True)


def test_a_free_tool_that_is_called_outside_a_task_is_in_the_ledger(start):
    shop = {"command": [sys.executable, str(SUPPORT / "shop_server.py")]}
    broker = start("p, *, call, tool/shop.refund, deny", connectors={"shop": shop})
    for name in "shop.find", "shop.refund":
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": {"order": 7}}}
        broker.client("app").post("/mcp", json=call, headers={"Accept": "application/json, text/event-stream"})
    rows = eventually(lambda: ledger(broker))
    assert [(row["tool"], row["team"], row["cost_usd"]) for row in rows] == [("shop.find", "support", "0.00")]


@pytest.mark.parametrize(("cost", "stops_work"), [(1, False), (60, True)])
def test_an_adjustment_that_uses_up_the_companys_budget_says_so(start, tmp_path, cost, stops_work):
    broker = start(budgets={"company": {"for": "*", "limit_usd": 50}})
    today = datetime.fromtimestamp(clock.now_ms() / 1000, UTC)
    (invoice := tmp_path / "invoice.csv").write_text(f"date,model,cost\n{today:%F},scripted-1,{cost}\n")
    ran = command(broker, "ledger", "reconcile", invoice, "--adjust")
    assert ran.returncode == 0, ran.stderr
    assert ("budget 'company' is used up" in ran.stderr) == stops_work
