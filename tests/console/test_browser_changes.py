"""Changing budgets, policy, keys and teams in real Chromium."""

import re
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from broker.testing import calls, says
from tests.console.test_browser import check, download, press, sign_in
from tests.support import OPEN_POLICY, ended, items, submit

DENY = "p, app, submit, kind/general, deny\n"


def test_someone_blocked_asks_for_more_and_an_admin_grants_tops_up_and_undoes(start, provider, page):
    provider.script = [calls("search_files", {"pattern": "a"}, input_tokens=199_900, output_tokens=0), says("ok")]
    people = {"for": "*", "each": "principal", "limit_usd": 5}
    broker = start(budgets={"all": {"for": "*", "limit_usd": 0.2}, "people": people})
    task, shared = submit(broker), page.locator("section", has=page.get_by_role("heading", name="all", exact=True))
    sign_in(page, broker, "app", "/budgets")
    expect(shared).to_contain_text("Used up")
    assert "$" not in shared.inner_text()
    check(page)
    shared.get_by_label("Amount in USD").fill("500")
    press(page, "Send the request")
    expect(page.get_by_text("Your request is sent.")).to_be_visible()

    sign_in(page, broker, "admin", "/budgets")
    expect(shared).to_contain_text("1 task is waiting for money. It takes at least $0.01 more")
    check(page)
    shared.get_by_label("Amount in USD").fill("-1")
    page.refusals += 3
    press(page, "Raise the limit")
    expect(page.get_by_role("alert")).to_have_text("Amount in USD: it must be greater than 0.")
    shared.get_by_label("Amount in USD").fill("5000000")
    press(page, "Raise the limit")
    expect(page.get_by_role("alert")).to_contain_text("$5,000,000.00 is more than")
    shared.get_by_label("Amount in USD").fill("6000000")
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Grant")
    press(page, "Yes, add it")
    expect(shared).to_contain_text("of $500.20")
    assert ended(broker, task)["status"] == "succeeded"
    press(page, "Undo")
    expect(shared).to_contain_text("of $0.20")

    anyone = page.locator("section", has_text="anyone's share")
    anyone.get_by_label("Whose share").fill("other")
    anyone.get_by_label("Amount in USD").fill("2")
    press(page, "Raise their limit")
    expect(page.locator("section", has_text="people · other")).to_contain_text("$0.00 of $7.00")


def test_an_admin_adds_changes_and_removes_a_budget(broker, page):
    sign_in(page, broker, "admin", "/budgets")
    press(page, "Add a budget", "link")
    for label, value in (("Name", "my team"), ("Whom it covers", "support"), ("Limit in USD", "20")):
        page.get_by_label(label, exact=True).fill(value)
    page.refusals += 1
    press(page, "Save the budget")
    expect(page.get_by_role("alert")).to_contain_text("Name: use letters")
    check(page)
    page.get_by_label("Name", exact=True).fill("team")
    press(page, "Save the budget")
    expect(page.locator("main")).to_contain_text("Did you mean team:support?")
    expect(page.locator(".badge")).to_have_text("Covers nobody")
    press(page, "Change its settings", "link")
    page.get_by_label("Whom it covers").fill("team:support")
    press(page, "Save the budget")
    expect(page.locator(".badge")).to_have_text("On track")
    press(page, "Change its settings", "link")
    press(page, "Remove the budget")
    expect(page.get_by_text("No budgets to show")).to_be_visible()


def test_an_admin_checks_saves_and_rolls_back_the_policy_and_reads_it_in_the_audit(broker, page):
    case = "- {name: apps work, principal: app, action: submit, object: kind/general, expect: allow}\n"
    broker.policy_path.with_name("tests.yaml").write_text(case)
    submit(broker)
    sign_in(page, broker, "admin", "/admin/policy?action=call&object=x&context=nonsense")
    page.refusals += 2
    expect(page.get_by_role("alert")).to_contain_text("write JSON")
    expect(page.get_by_label("What conditions see")).to_have_value("nonsense")
    page.goto(f"{broker.url}/admin/policy")
    editor, save = page.get_by_label("policy.csv"), page.get_by_role("button", name="Save and put in force")
    editor.fill(OPEN_POLICY + "p, broken\n")
    assert page.locator(".gutter").first.inner_text().split()[-1] == "14"
    press(page, "Check this draft")
    expect(page.get_by_role("alert")).to_contain_text("policy.csv:13: a cell is missing")
    editor.fill(OPEN_POLICY + "g, ann, role:lead\n")
    press(page, "Check this draft")
    expect(save).to_be_visible()
    editor.fill(OPEN_POLICY + DENY)
    expect(save).to_have_count(0)
    press(page, "Check this draft")
    expect(page.locator("#effect")).to_contain_text(re.compile(r"A test fails: apps work.*1 of \d+ decisions", re.S))
    check(page)
    page.get_by_label("Save although tests fail").check()
    save.click()
    expect(page.get_by_text("The policy is saved")).to_be_visible()
    assert broker.policy_path.read_text() == OPEN_POLICY + DENY

    press(page, "All versions", "link")
    check(page)
    press(page, "Version 1", "link")
    check(page)
    press(page, "Roll back to this version", "link")
    expect(page.locator("#effect .removed")).to_contain_text(DENY)
    save.click()
    expect(page.get_by_text("The policy is saved")).to_be_visible()
    assert broker.policy_path.read_text() == OPEN_POLICY

    press(page, "Audit", "link")
    assert "has the right" not in page.locator("table").inner_text()
    page.locator(".day a").first.click()
    page.get_by_role("row", name="Back to version 1").get_by_text("The change").click()
    expect(page.locator("details[open] .removed")).to_contain_text(DENY)
    check(page)
    assert "admin changed the policy." in [row["summary"] for row in download(page, "These entries, CSV")]


def test_read_only_files_are_offered_as_downloads(broker, page, monkeypatch):
    monkeypatch.setattr("broker.ops.editing.why_read_only", lambda config, folder: "They are read-only.")

    def downloaded(button):
        with page.expect_download() as started:
            press(page, button)
        return Path(started.value.path())

    sign_in(page, broker, "admin", "/admin/policy")
    page.get_by_label("policy.csv").fill(OPEN_POLICY + DENY)
    press(page, "Check this draft")
    assert zipfile.Path(downloaded("Download the draft"), "policy.csv").read_text() == OPEN_POLICY + DENY
    page.goto(f"{broker.url}/budgets/edit")
    for label, value in (("Name", "all"), ("Whom it covers", "*"), ("Limit in USD", "20")):
        page.get_by_label(label, exact=True).fill(value)
    assert 'all: {for: "*", limit_usd: 20, per: month' in downloaded("Download budgets.yaml").read_text()
    page.goto(f"{broker.url}/admin/teams")
    page.get_by_label("Team name").fill("sales")
    page.get_by_label("Members").fill("ann, bob")
    assert downloaded("Download the rules").read_text().endswith("g, ann, team:sales\ng, bob, team:sales\n")
    assert [file.name for file in broker.policy_path.parent.iterdir()] == ["policy.csv"]


@pytest.mark.parametrize("page", [{"permissions": ["clipboard-read", "clipboard-write"]}], indirect=True)
def test_an_admin_sets_up_a_team_and_handles_its_keys(broker, page):
    admin = broker.client("admin")
    for number in range(30):
        admin.post("/v1/keys", json={"principal": f"app{number}"})
    sign_in(page, broker, "admin", "/admin/teams")
    for label, value in (("Team name", "sales"), ("Monthly budget", "5"), ("First key", "shop")):
        page.get_by_label(label).fill(value)
    press(page, "Set up the team")
    press(page, "Copy")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    headers = {"Authorization": f"Bearer {page.evaluate('navigator.clipboard.readText()')}"}
    assert admin.get("/v1/me", headers=headers).json()["teams"] == ["sales"]
    check(page)

    press(page, "Keys", "link")
    page.get_by_label("Principal", exact=True).fill("twice")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("#made")).to_contain_text("twice")
    page.get_by_label("Principal", exact=True).press("Enter")
    expect(page.locator("#keys tbody tr")).to_have_count(33)
    page.get_by_role("row", name="shop").get_by_role("button", name="Rotate").click()
    expect(page.locator("#made")).to_contain_text("shop")
    expect(page.locator("#new-key")).to_be_in_viewport()
    assert len(items(admin, "/v1/keys", principal="twice")) == 1
    page.get_by_label("Find a key").fill("SHO")
    page.keyboard.press("Enter")
    expect(page.locator("#keys tbody tr")).to_have_count(2)
    press(page, "shop", "link")
    expect(page.get_by_role("row", name="executor/loop")).to_contain_text("team:sales")
    check(page)
    press(page, "Policy", "link")
    page.get_by_label("team-sales.csv").fill("")
    press(page, "Check this draft")
    press(page, "Save and put in force")
    expect(page.get_by_text("The policy is saved")).to_be_visible()
    assert [file.name for file in broker.policy_path.parent.iterdir()] == ["policy.csv"]


@pytest.mark.parametrize("page", [{"timezone_id": "Europe/Berlin"}], indirect=True)
def test_the_time_zone_starts_as_the_browsers_and_a_choice_is_kept_and_tables_sort(start, provider, page):
    broker = start()
    for by, tokens in (("app", 9000), ("other", 120_000), ("admin", 20_000)):
        provider.script = [says("ok", input_tokens=tokens, output_tokens=0)]
        submit(broker, by=by)
    sign_in(page, broker, "finance", "/spend?by=principal")
    press(page, "Europe/Berlin", "link")
    page.get_by_label("Show days and times in").select_option("Asia/Tokyo")
    check(page)
    press(page, "Keep it")
    names = page.get_by_role("region", name="Breakdown").locator("td.name")
    expect(names).to_have_text(["other", "admin", "app"])
    for heading, order in (("Principal", ["admin", "app", "other"]), ("Tokens", ["other", "admin", "app"])):
        press(page, heading)
        expect(names).to_have_text(order)
    page.refusals += 1
    page.goto(f"{broker.url}/spend?first=2026-02-01&last=2026-01-01")
    expect(page.get_by_role("alert")).to_contain_text("The last day must be")
    expect(page.get_by_label("First day")).to_have_value("2026-02-01")
    expect(page.locator(".head")).to_contain_text("Asia/Tokyo")


def test_a_draft_that_another_save_has_overtaken_says_so_and_can_still_be_saved(broker, page):
    sign_in(page, broker, "admin", "/admin/policy")
    admin, theirs, mine = broker.client("admin"), "g, ann, role:lead\n", "g, bob, role:lead\n"
    saved = {"files": {"policy.csv": OPEN_POLICY + theirs}, "base": admin.get("/v1/policy").json()["version"]}
    page.get_by_label("policy.csv").fill(OPEN_POLICY + mine)
    admin.put("/v1/policy", json=saved).raise_for_status()
    press(page, "Check this draft")
    expect(page.locator("#effect")).to_contain_text(re.compile("-g, ann.*Another version has been saved", re.S))
    page.get_by_label("policy.csv").fill(OPEN_POLICY + theirs + mine)
    press(page, "Check this draft")
    press(page, "Save over the newer version")
    expect(page.get_by_text("The policy is saved")).to_be_visible()
    assert broker.policy_path.read_text() == OPEN_POLICY + theirs + mine


@pytest.mark.parametrize("page", [{"viewport": {"width": 360, "height": 700}}], indirect=True)
def test_a_phone_shows_the_way_to_the_admin_pages(broker, page):
    sign_in(page, broker, "admin", "/budgets")
    expect(page.get_by_role("link", name="Admin", exact=True)).to_be_in_viewport(ratio=1)


def test_an_admin_writes_a_first_test_of_the_policy(broker, page):
    case = "- {principal: app, action: submit, object: kind/general, expect: %s}\n"
    sign_in(page, broker, "admin", "/admin/policy")
    page.get_by_text("tests.yaml").click()
    page.get_by_label("tests.yaml").fill(case % "deny")
    press(page, "Check this draft")
    expect(page.locator("#effect")).to_contain_text("0 of 1 tests pass")
    page.get_by_label("tests.yaml").fill(case % "allow")
    press(page, "Check this draft")
    expect(page.locator("#effect")).to_contain_text("1 of 1 tests pass")
    check(page)
    press(page, "Save and put in force")
    expect(page.get_by_text("The policy is saved")).to_be_visible()
    assert broker.policy_path.with_name("tests.yaml").read_text() == case % "allow"
