"""Device sign-in, with a key and at a real identity provider."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from broker.config.oidc import OidcConfig
from broker.identity import Caller, digest, people, sign_ins
from broker.store.migrations import migrate
from broker.store.sqlite import SqliteDb
from broker.util import clock
from tests.support import ROOT, eventually, items, sql
from tests.support.sign_in import (
    DEVICE_GRANT,
    bearer,
    browser,
    confirm,
    identity_provider,
    oauth,
    reconfigure,
    send_form,
    sign_in_device,
    through_provider,
)

GROUPS = {"Finance": "role:finance", "Help Desk": "team:support"}


@pytest.fixture
def provider_of(broker):
    with identity_provider(broker, GROUPS) as found:
        yield found


@pytest.fixture
def oidc(provider_of):
    return provider_of[0]


@pytest.fixture
def skip_minutes(monkeypatch):
    def skip(minutes):
        earlier = clock.now_ms
        monkeypatch.setattr(clock, "now_ms", lambda: earlier() + minutes * 60_000)

    return skip


def me(broker, tokens):
    return broker.client("app").get("/v1/me", headers=bearer(tokens))


def renew(broker, tokens):
    return oauth(broker, "token", grant_type="refresh_token", refresh_token=tokens["refresh_token"])


def set_groups(oidc, **accounts):
    httpx2.post(f"{oidc['issuer']}/accounts", json=accounts, trust_env=False).raise_for_status()


def test_a_device_gets_tokens_once_and_only_after_its_code_is_confirmed(broker):
    started = oauth(broker, "device_authorization", unheard_of="x").json()

    def poll():
        return oauth(broker, "token", grant_type=DEVICE_GRANT, device_code=started["device_code"])

    person = browser(broker, "app")
    assert started["user_code"] in person.get(started["verification_uri_complete"]).text
    assert (poll().status_code, poll().json()["error"]) == (400, "authorization_pending")
    confirm(person, started["user_code"].lower().replace("-", " "))
    tokens = poll().json()
    assert (me(broker, tokens).json()["principal"], tokens["expires_in"], tokens["email"]) == ("app", 900, "app")
    assert poll().json()["error"] == "expired_token"
    assert "wrong, used or expired" in browser(broker, "other").get(started["verification_uri_complete"]).text
    stored = str([sql(broker, f"SELECT * FROM {table}") for table in ("sign_ins", "sign_in_tokens", "audit")])
    assert tokens["access_token"] not in stored and tokens["refresh_token"] not in stored


def test_a_code_can_be_refused_and_runs_out(broker, skip_minutes):
    refused, forgotten = (oauth(broker, "device_authorization").json() for _ in range(2))
    confirm(person := browser(broker, "app"), refused["user_code"], decision="deny")
    assert oauth(broker, "token", grant_type=DEVICE_GRANT, **refused).json()["error"] == "access_denied"
    skip_minutes(11)
    assert oauth(broker, "token", grant_type=DEVICE_GRANT, **forgotten).json()["error"] == "expired_token"
    assert [person.get("/device?user_code=BBBB").status_code for _ in range(40)][::39] == [404, 429]


def test_each_token_does_one_job_for_a_short_time(broker, skip_minutes):
    tokens = sign_in_device(broker, person := browser(broker, "app"))
    for other in (tokens["refresh_token"], person.cookies["broker_session"]):
        assert me(broker, {"access_token": other}).status_code == 401
    assert renew(broker, {"refresh_token": tokens["access_token"]}).status_code == 401
    skip_minutes(16)
    assert (me(broker, tokens).status_code, me(broker, tokens).headers["x-should-retry"]) == (401, "false")
    renewed = renew(broker, tokens).json()
    assert me(broker, renewed).status_code == 200
    skip_minutes(2)
    assert renew(broker, tokens).json()["error"] == "invalid_grant"
    renewed = renew(broker, renewed).raise_for_status().json()
    skip_minutes(30 * 24 * 60)
    assert renew(broker, renewed).json()["error"] == "invalid_grant"


@pytest.mark.parametrize("how", ["access_token", "refresh_token", "by its owner", "by an admin", "with its key"])
def test_an_ended_sign_in_stops_at_once(broker, how):
    tokens, admin = sign_in_device(broker, person := browser(broker, "app")), broker.client("admin")
    [device] = [each for each in items(broker.client("app"), "/v1/sign-ins") if each["client"] == "claude_code"]
    assert broker.client("other").post(f"/v1/sign-ins/{device['id']}/end").status_code == 403
    if how in tokens:
        oauth(broker, "revoke", token=tokens[how]).raise_for_status()
    elif how == "with its key":
        admin.post(f"/v1/keys/{device['key_id']}/revoke")
    else:
        send_form(person if how == "by its owner" else browser(broker, "admin"), f"/sign-ins/{device['id']}/end")
    assert (me(broker, tokens).status_code, renew(broker, tokens).status_code) == (401, 401)
    assert device["id"] not in admin.get("/v1/people").text


def test_a_renewal_asks_the_identity_provider_again(broker, oidc):
    tokens = sign_in_device(broker, browser(broker), "alice")
    assert me(broker, tokens).json()["roles"] == ["role:finance"]
    set_groups(oidc, alice=["Help Desk"])
    # This provider revokes the whole grant if it sees a refresh token twice.
    with ThreadPoolExecutor() as pool:
        *_, tokens = [reply.raise_for_status().json() for reply in pool.map(renew, [broker] * 3, [tokens] * 3)]
    assert me(broker, tokens).json()["roles"] == ["team:support"]
    [alice] = items(broker.client("admin"), "/v1/people", search="ALI")
    assert (alice["teams"], alice["groups"]) == (["support"], ["Help Desk"])
    assert sorted(each["client"] for each in alice["sign_ins"]) == ["claude_code", "console"]
    set_groups(oidc, alice=None)
    refused = renew(broker, tokens)
    assert (refused.status_code, refused.json()["error"], me(broker, tokens).status_code) == (401, "invalid_grant", 401)


def test_two_devices_of_one_browser_renew_apart(broker, oidc):
    through_provider(person := browser(broker), person.get("/tasks"), "alice")
    first, second = (sign_in_device(broker, person, "alice") for _ in range(2))
    assert [renew(broker, tokens).status_code for tokens in (first, second, first, second)] == [200] * 4


def test_a_provider_that_is_down_renews_nothing_and_signs_nobody_out(broker, provider_of):
    tokens = sign_in_device(broker, browser(broker), "alice")
    provider_of[1].kill()
    assert (renew(broker, tokens).status_code, me(broker, tokens).status_code) == (503, 200)


def test_a_device_that_the_provider_cannot_be_asked_about_ends_with_the_browser(broker, oidc, skip_minutes):
    through_provider(person := browser(broker), person.get("/tasks"), "alice")
    started = oauth(broker, "device_authorization").json()
    send_form(person, "/device", user_code=started["user_code"], decision="approve")
    tokens = renew(broker, oauth(broker, "token", grant_type=DEVICE_GRANT, **started).json()).raise_for_status().json()
    skip_minutes(61)
    assert renew(broker, tokens).status_code == 401


def test_a_removed_mapping_takes_the_rights_away_at_once(start):
    broker = start("p, app, impersonate, oidc:*, allow\np, role:finance, admin, keys, allow\n")
    with identity_provider(broker, {"Finance": ["role:finance", "team:support"]}) as (oidc, _):
        tokens = sign_in_device(broker, person := browser(broker), "alice")

        def rights():
            on_her_behalf = broker.client("app").post("/v1/tasks", json={"input": "x", "on_behalf_of": "oidc:alice"})
            device = broker.client("app").get("/v1/keys", headers=bearer(tokens))
            return [reply.is_success for reply in (person.get("/admin/people"), device, on_her_behalf)]

        assert rights() == [True] * 3
        reconfigure(broker, oidc=oidc | {"groups": {"Others": ["role:finance", "team:support"]}})
        assert rights() == [False] * 3
        reconfigure(broker, oidc=None)
        assert me(broker, tokens).status_code == 401


def test_single_sign_on_works_in_two_tabs_at_once(broker, oidc):
    person = browser(broker)
    tabs = [person.get("/sign-in/provider", params={"next": target}) for target in ("/budgets", "/tasks")]
    first = person.post(tabs[0].url, data={"login": "alice"})
    cookie = person.cookies["broker_session"]
    second = person.post(tabs[1].url, data={"login": "alice"})
    assert [(page.status_code, page.url.path) for page in (first, second)] == [(200, "/budgets"), (200, "/tasks")]
    assert person.cookies["broker_session"] == cookie


def test_signing_out_works_while_rate_limited(start):
    broker = start(rate_limits={"all": {"for": "*", "requests_per_minute": 3}})
    person = browser(broker, "app")
    kept = {"Cookie": f"broker_session={person.cookies['broker_session']}"}
    assert [person.get("/tasks").status_code for _ in range(3)][-1] == 429
    assert send_form(person, "/sign-out").url.path == "/sign-in"
    assert person.get("/tasks", headers=kept).url.path == "/sign-in"


def test_browsers_and_people_of_format_1_keep_the_roles_that_a_group_still_gives(tmp_path):
    db = SqliteDb(tmp_path / "old.db")
    db.connection.executescript((ROOT / "tests/store/format_1/sqlite.sql").read_text())
    roles, now = '["role:finance","role:gone"]', clock.now_ms()
    db.run("INSERT INTO sessions VALUES (?, 0, 'oidc:alice', ?, NULL, ?)", digest("cookie"), roles, now + 60_000)
    db.run("INSERT INTO people VALUES ('oidc:alice', ?, ?)", roles, now)
    migrate(db)
    oidc = OidcConfig(issuer="https://login.example", audience="x", groups=GROUPS)
    assert sign_ins.holder(db, "cookie", "cookie", oidc) == Caller("oidc:alice", ("role:finance",))
    assert people.groups_of(db, "oidc:alice", oidc) == ["role:finance"]
    db.close()


def test_a_waiting_task_loses_the_roles_of_a_removed_mapping(start):
    broker = start("p, *, submit, kind/held, ask\n")
    with identity_provider(broker, {"Finance": "team:support"}) as (oidc, _):
        headers = bearer(sign_in_device(broker, browser(broker), "alice"))
        admin = broker.client("admin")
        task = admin.post("/v1/tasks?wait=60", json={"input": "x", "kind": "held"}, headers=headers).json()
        reconfigure(broker, oidc=oidc | {"groups": {}})
        admin.post(f"/v1/approvals/{task['waiting']['approval_id']}", json={"decision": "approve"}).raise_for_status()
        assert eventually(lambda: admin.get(f"/v1/tasks/{task['id']}").json()["stop_reason"]) == "denied"
