"""Cost exports in the forms that the vendors' consoles write."""

import json

import pytest

from broker.ledger.reconcile import model_key
from tests.ledger.test_books import book, command, report, spent
from tests.support import PRICE

OPENAI = "start_time,end_time,start_time_iso,end_time_iso,amount_value,amount_currency,line_item,project_id\n"
ANTHROPIC = "usage_date_utc,model,workspace,api_key,usage_type,context_window,token_type,cost_usd,cost_type\n"
SEARCHES = json.dumps({"provider_tools": {"web_search": {"uses": 3, "usd_each": "0.01"}}})


def openai_row(day, amount="", item=""):
    start, cells = 1798675200 + day * 86400, f'{amount},usd,"{item}",proj_1' if amount else ",,,"
    return f"{start},{start + 86400},2027-01-{day:02}T00:00:00,2027-01-{day + 1:02}T00:00:00,{cells}\n"


def anthropic_row(model, amount, tokens="output"):
    kind = "--,--,--" if model == "--" else f"message,≤ 200k,{tokens}"
    return f"2027-01-15,{model},Default,key,{kind},{amount},{'web_search' if model == '--' else 'token'}\n"


def having(start, **names):
    return start(models={ours: {"provider": "scripted", "name": name, "price": PRICE} for ours, name in names.items()})


def reconciled(broker, text, *options):
    (invoice := broker.log_path.with_name("invoice.csv")).write_text(text)
    ran = command(broker, "ledger", "reconcile", invoice, "--json", *options)
    assert ran.returncode == 0, ran.stderr
    return [(i["day"][-2:], i["model"], i["variance_usd"], i["status"]) for i in json.loads(ran.stdout)["items"]]


def test_openais_export_shows_our_spending_on_its_idle_days(start):
    broker = having(start, fast="gpt-5.1")
    book(broker, spent("2027-01-14T12:00Z", 2), spent(usd=1.03, detail=SEARCHES), spent("2027-01-17T12:00Z", 4))
    items = {
        "gpt-5_1-2025-11-13, cached input": "0E-6176",
        "gpt-5.1-2025-11-13, input": "0.2500000000000000000000000000",
        "priority | gpt-5_1-2025-11-13, output": "0.7500000000000000000000000000",
        "web search tool calls": "0.03000000000000000000000000000",
    }
    rows = [openai_row(14), *(openai_row(15, amount, item) for item, amount in items.items())]
    assert reconciled(broker, "".join([OPENAI, *rows, openai_row(16), openai_row(17)])) == [
        ("14", "gpt-5.1", "-2.00", "differs"),
        ("15", "gpt-5.1", "0.00", "ok"),
        ("15", "provider tools", "0.00", "ok"),
        ("17", "gpt-5.1", "-4.00", "differs"),
    ]
    by_day = [("14", None, "-2.00", "differs"), ("15", None, "0.00", "ok")]
    assert reconciled(broker, OPENAI + openai_row(14) + openai_row(15, "1.03")) == by_day


def test_a_correct_export_from_anthropic_books_nothing(start):
    broker = having(start, fast="claude-haiku-4-5-20251001", alias="claude-haiku-4-5", big="claude-opus-4-0")
    advice = json.dumps({"side_passes": [{"model": "big", "cost_usd": "2.00"}]})
    book(broker, spent(usd=1.03, detail=SEARCHES), spent(usd=2.5, model="alias", detail=advice), spent(usd=0.012))
    # Each row is rounded to a cent: these stand for 0.504.
    haiku = [
        anthropic_row("Claude Haiku 4.5", "0.50", kind) for kind in ("input_no_cache", "input_cache_read", "output")
    ]
    export = "".join([ANTHROPIC, *haiku, anthropic_row("Claude Opus 4", "2.00"), anthropic_row("--", "0.03")])
    assert reconciled(broker, export, "--adjust") == [
        ("15", "claude-haiku-4-5-20251001", "-0.012", "ok"),
        ("15", "claude-opus-4-0", "0.00", "ok"),
        ("15", "provider tools", "0.00", "ok"),
    ]
    assert reconciled(broker, export, "--tolerance", "0.005")[0][3] == "differs"
    assert report(broker, by="model", type="adjustment") == []

    export += anthropic_row("--", "1.00") + anthropic_row("Claude Haiku 4.5", "0.10")
    assert [row[3] for row in reconciled(broker, export, "--adjust")] == ["adjusted", "ok", "adjusted"]
    assert [row[2] for row in reconciled(broker, export, "--adjust")] == ["0.00"] * 3
    assert report(broker, by="model", type="adjustment") == [("provider tools", "1.00"), ("fast", "0.088")]


def test_searches_stay_with_their_model_where_the_invoice_has_no_row_for_them(broker):
    book(broker, spent(usd=1.03, detail=SEARCHES))
    assert reconciled(broker, "date,model,cost\n2027-01-15,scripted-1,1.03\n") == [("15", "scripted-1", "0.00", "ok")]


@pytest.mark.parametrize(
    "names",
    [
        ("claude-3-5-sonnet-20241022", "Claude 3.5 Sonnet 2024-10-22", "Claude Sonnet 3.5", "claude-3-5-sonnet-latest"),
        ("claude-sonnet-4-5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5@20250929"),
        ("claude-sonnet-4-5", "anthropic/claude-4.5-sonnet-20250929", "Claude Sonnet 4.5 (Amazon Bedrock Edition)"),
        ("gpt-image-1", "batch api | gpt-image-1 text, input"),
        ("gemini-2.0-flash", "models/gemini-2.0-flash-001", "Gemini 2.0 Flash"),
    ],
)
def test_a_model_is_known_under_each_of_its_spellings(names):
    assert len(set(map(model_key, names))) == 1


def test_different_models_are_kept_apart():
    names = ["gpt-5", "gpt-5-mini", "gpt-5.4", "gpt-4.5", "gpt-4", "gpt-4o", "claude-opus-4", "claude-opus-4-1"]
    names += ["deepseek-v3", "deepseek-v4"]
    names += ["ft:gpt-4o-2024-08-06:acme::1", "gemini-2.5-flash", "gemini-2.5-flash-image", "text-embedding-3-small"]
    assert len(set(map(model_key, names))) == len(names)
