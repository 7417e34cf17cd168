"""Setting up a team, handling keys, and becoming the first admin."""

import os
import pty
import re
import subprocess
import sys

import httpx2
import pytest

from broker.config.load import load_config
from broker.identity import Caller, people
from broker.store import write_once
from broker.util import clock
from tests.cli.test_cli import broker_command
from tests.support import OPEN_POLICY, items

SALES = {"name": "sales", "executors": ["loop"], "models": ["fast"], "limit_usd": 5, "key_for": "shop"}


def test_a_new_teams_key_works_at_once_against_its_budget(broker):
    admin = broker.client("admin")
    key = admin.post("/v1/teams", json=SALES | {"members": ["oidc:ann@acme.example"]}).json()["key"]
    task = admin.post(
        "/v1/tasks?wait=60", json={"input": "x"}, headers={"Authorization": f"Bearer {key['key']}"}
    ).json()
    assert (task["status"], task["team"]) == ("succeeded", "sales")
    assert [(b["for"], b["spent_usd"]) for b in items(admin, "/v1/budgets")] == [("team:sales", task["cost_usd"])]
    shown = admin.get(f"/v1/keys/{key['id']}").json()
    assert [rule["object"] for rule in shown["rules"]] == ["kind/*", "executor/loop", "model/fast"]
    assert (shown["teams"], shown["budgets"]) == (["sales"], ["sales"])
    assert broker.policy_path.read_text() == OPEN_POLICY


@pytest.mark.parametrize(
    "wrong",
    [
        {"name": "Support"},
        {"name": "taken"},
        {"members": ["oidc:*"]},
        {"members": ["role:admin"]},
        {"members": ["app"]},
        {"key_for": "admin"},
        {"key_for": "finance"},
        {"models": []},
        {"executors": ["lop"]},
        {"timezone": "Mars/Base"},
    ],
)
def test_a_team_that_cannot_be_made_leaves_nothing_behind(start, wrong):
    broker = start(budgets={"taken": {"for": "app", "limit_usd": 1}})
    assert broker.client("admin").post("/v1/teams", json=SALES | wrong).status_code in (409, 422)
    assert [file.name for file in broker.policy_path.parent.iterdir()] == ["policy.csv"]
    assert not broker.config_path.with_name("budgets.yaml").exists()
    assert len(items(broker.client("admin"), "/v1/keys")) == 1


def test_someone_whose_group_gives_them_a_team_is_not_put_in_a_second(start):
    broker = start(oidc={"issuer": "http://127.0.0.1:1", "audience": "urn:broker", "groups": {"Help": "team:support"}})
    write_once(load_config(broker.config_path), people.note, Caller("oidc:ann", ("team:support",)), clock.now_ms())
    refusal = broker.client("admin").post("/v1/teams", json=SALES | {"members": ["oidc:ann"]}).json()
    assert "oidc:ann is in the team support" in refusal["detail"]


def test_only_a_test_that_the_team_breaks_keeps_it_from_being_made(broker):
    case = "- {{name: {0}, principal: {0}, action: submit, object: kind/general, expect: deny}}\n"
    broker.policy_path.with_name("tests.yaml").write_text(case.format("app") + case.format("shop"))
    admin = broker.client("admin")
    assert "shop" in admin.post("/v1/teams", json=SALES).json()["detail"]
    assert admin.post("/v1/teams", json=SALES | {"key_for": "store"}).json()["key"]["principal"] == "store"


def test_a_team_takes_the_right_to_each_of_its_parts(start):
    editor = start("p, editor, admin, policy, allow\n").client("editor")
    for extra, status in (({"key_for": "shop"}, 403), ({"limit_usd": 1}, 403), ({}, 201)):
        assert editor.post("/v1/teams", json={"name": "sales", "members": ["ann"]} | extra).status_code == status


def test_a_repeated_request_makes_no_second_key_and_keys_can_be_searched(broker):
    admin, once = broker.client("admin"), {"Idempotency-Key": "once"}
    made, repeat = (admin.post("/v1/keys", json={"principal": "Help_Desk"}, headers=once).json() for _ in range(2))
    assert (repeat["code"], repeat["key_id"]) == ("already_made", made["id"])
    for search, found in (("p_d", 1), (made["id"][-12:], 1), ("p%d", 0), ("he_p", 0)):
        assert len(items(admin, "/v1/keys", search=search)) == found
    assert len(items(admin, "/v1/audit", action="keys.create")) == 2


def signs_in_as_admin(link):
    with httpx2.Client(trust_env=False, follow_redirects=True) as client:
        return (
            client.get(link).is_success and "/admin/audit" in client.get(link.split("/sign-in")[0] + "/admin/keys").text
        )


def test_the_console_command_prints_a_link_that_works_once(broker, tmp_path):
    link = broker_command(
        "console", "--config", broker.config_path, cwd=tmp_path, env={"BROKER_URL": broker.url}
    ).stdout.strip()
    assert [signs_in_as_admin(link) for _ in range(2)] == [True, False]


def test_a_first_serve_prints_the_link_on_a_terminal_and_never_in_a_log(start):
    broker = start(own_process=True)
    httpx2.get(f"{broker.url}/healthz", trust_env=False)
    broker.stop()
    assert "broker console" in (log := broker.log_path.read_text()) and "code=" not in log
    terminal, its_end = pty.openpty()
    command = [sys.executable, "-m", "broker", "serve", "--config", broker.config_path, "--port", "0"]
    with subprocess.Popen(command, stderr=its_end) as server, open(terminal) as said:
        os.close(its_end)
        try:
            assert signs_in_as_admin(next(found[0] for line in said if (found := re.search(r"http\S+code=\w+", line))))
        finally:
            server.terminate()
