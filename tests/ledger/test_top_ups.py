import json

import pytest

from tests.support import items

SUPPORT = {"for": "team:support", "limit_usd": 1}
SALES = {"for": "team:sales", "limit_usd": 1}
PEOPLE = {"for": "*", "each": "principal", "limit_usd": 1}


def top_ups_with(broker, budgets):
    broker.stop()
    broker.config_path.write_text(json.dumps(json.loads(broker.config_path.read_text()) | {"budgets": budgets}))
    broker.start()
    listed = items(broker.client("admin"), "/v1/budgets")
    return {(row["name"], row["principal"]): row["topped_up_usd"] for row in listed if row["topped_up_usd"] != "0.00"}


@pytest.mark.parametrize(
    ("edited", "holder"),
    [
        ({"b": SUPPORT}, "b"),
        ({"a": SUPPORT | {"timezone": "Asia/Tokyo"}}, "a"),
        ({"b": SUPPORT | {"timezone": "America/New_York", "limit_usd": 2}}, "b"),
        ({"a": SUPPORT | {"per": "total"}}, "a"),
        ({"a": SALES}, "a"),
        ({"a": SALES, "b": SUPPORT}, "b"),
        ({"a": SUPPORT, "b": SUPPORT}, "a"),
        ({"b": SUPPORT, "c": SUPPORT}, "b"),
        ({"b": SALES}, None),
    ],
)
def test_a_top_up_follows_its_budget_through_an_edit_and_back_and_is_never_doubled(start, edited, holder):
    broker = start(budgets={"a": SUPPORT})
    broker.client("admin").post("/v1/budgets/a/top-ups", json={"amount_usd": 5})
    assert top_ups_with(broker, edited) == ({(holder, None): "5.00"} if holder else {})
    assert top_ups_with(broker, {"a": SUPPORT}) == {("a", None): "5.00"}


def test_each_persons_top_up_stays_their_own(start):
    broker = start(budgets={"a": PEOPLE})
    broker.client("admin").post("/v1/budgets/a/top-ups", json={"amount_usd": 5, "principal": "ann", "confirm": True})
    assert top_ups_with(broker, {"b": PEOPLE | {"timezone": "Asia/Tokyo"}}) == {("b", "ann"): "5.00"}


def test_a_top_up_for_a_name_that_nobody_has_is_booked_only_once_confirmed(start):
    broker = start("g, annika, team:support\np, admin, *, *, allow\n", budgets={"a": PEOPLE})
    admin, path = broker.client("admin"), "/v1/budgets/a/top-ups"
    asked = admin.post(path, json={"amount_usd": 500, "principal": "anika"})
    assert (asked.status_code, asked.json()["code"]) == (409, "confirmation_needed")
    assert "Did you mean annika?" in asked.text and "whole limit" in asked.text
    assert admin.post(path, json={"amount_usd": 5, "principal": "anika"}).status_code == 409
    assert not any(budget["top_ups"] for budget in items(admin, "/v1/budgets"))
    assert admin.post(path, json={"amount_usd": 5, "principal": "annika"}).is_success
    assert admin.post(path, json={"amount_usd": 5, "principal": "starts-monday", "confirm": True}).is_success
