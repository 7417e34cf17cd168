"""Bearer tokens from a real OpenID provider."""

import json
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock
from urllib.parse import parse_qs

import httpx2
import jwt
import pytest

from broker.config.oidc import OidcConfig
from broker.errors import BrokerError
from broker.identity.oidc import OidcProvider
from broker.identity.oidc_sign_in import SignInAttempt
from broker.util import clock
from tests.support import SUPPORT, need
from tests.support.receiver import Receiver

FOLDER = SUPPORT / "oidc"
AUDIENCE = "urn:broker"


@pytest.fixture(scope="module")
def issuer():
    need(None if (FOLDER / "node_modules").exists() else "Run `npm ci` in tests/support/oidc.")
    with subprocess.Popen(
        ["node", "provider.js"], cwd=FOLDER, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield next(line for line in process.stdout if line.startswith(b"http")).decode().strip()


@pytest.fixture
def broker(start, issuer):
    groups = {"Help Desk": "team:support", "Contractors": ["role:outside"]}
    return start(
        "p, role:outside, submit, *, deny\np, app, impersonate, oidc:*, allow",
        oidc={"issuer": issuer, "audience": AUDIENCE, "groups": groups},
    )


def token(issuer, subject="alice", audience=AUDIENCE, **claims):
    form = {"grant_type": "client_credentials", "client_id": subject, "client_secret": "made-up", "resource": audience}
    reply = httpx2.post(f"{issuer}/token", data=form, headers={"x-claims": json.dumps(claims)}, trust_env=False)
    return reply.raise_for_status().json()["access_token"]


def ask(broker, bearer, path="/v1/me", body=None):
    headers = {"Authorization": f"Bearer {bearer}"}
    return broker.client("app").request("POST" if body else "GET", path, json=body, headers=headers)


def test_groups_give_the_mapped_roles_and_no_others(broker, issuer):
    alice = token(issuer, groups=["Help Desk", "role:admin"])
    assert ask(broker, alice).json()["roles"] == ["team:support"]
    task = ask(broker, alice, "/v1/tasks?wait=60", {"input": "x"}).json()
    assert (task["status"], task["principal"], task["team"]) == ("succeeded", "oidc:alice", "support")
    assert (
        ask(broker, token(issuer, groups=["Help Desk", "Contractors"]), "/v1/tasks", {"input": "x"}).status_code == 403
    )


def test_the_doctor_finds_the_signing_keys(broker, issuer):
    command = [sys.executable, "-m", "broker", "doctor", "--json", "--config", broker.config_path]
    doctor = subprocess.run(command, capture_output=True, text=True)
    assert (doctor.returncode, f"signing keys at {issuer}: 1" in doctor.stdout) == (0, True), doctor.stdout


def test_work_on_a_persons_behalf_is_bound_by_the_groups_of_their_last_token(broker, issuer, monkeypatch):
    def on_her_behalf():
        return broker.client("app").post("/v1/tasks", json={"input": "x", "on_behalf_of": "oidc:alice"})

    assert on_her_behalf().status_code == 403
    for groups, status in ((["Help Desk", "Contractors"], 403), (["Help Desk"], 201)):
        ask(broker, token(issuer, groups=groups))
        assert on_her_behalf().status_code == status
    later = clock.now_ms() + 31 * 86_400_000
    monkeypatch.setattr(clock, "now_ms", lambda: later)
    assert on_her_behalf().json()["code"] == "sign_in_needed"


@pytest.mark.parametrize("subject", ["admin", "role:admin"])
def test_a_subject_cannot_pass_for_a_role_or_a_keys_holder(broker, issuer, subject):
    assert ask(broker, token(issuer, subject), "/v1/keys").status_code == 403


def test_a_token_that_is_not_exactly_right_is_refused(broker, issuer, monkeypatch):
    good = token(issuer)
    head, body, _ = good.split(".")
    claims, key_id = jwt.decode(good, options={"verify_signature": False}), jwt.get_unverified_header(good)["kid"]
    for wrong in (
        token(issuer, audience="urn:another-service"),
        token(issuer, _claim_names={"groups": "elsewhere"}),
        f"{head}.{body}.{token(issuer, 'admin').split('.')[2]}",
        jwt.encode(claims, None, "none", {"kid": key_id}),
        jwt.encode(claims, "made-up" * 8, "HS256", {"kid": key_id}),
        "a.b.c",
    ):
        assert ask(broker, wrong).status_code == 401
    assert ask(broker, good).status_code == 200
    monkeypatch.setattr("broker.identity.oidc.CLOCK_SKEW_S", -601)
    assert ask(broker, good).status_code == 401


def test_an_email_is_a_subject_only_once_verified(start, issuer):
    broker = start(oidc={"issuer": issuer, "audience": AUDIENCE, "subject_claim": "email"})
    assert ask(broker, token(issuer, email="A@acme.example")).status_code == 401
    verified = token(issuer, email="A@acme.example", email_verified=True)
    assert ask(broker, verified).json()["principal"] == "oidc:a@acme.example"


def test_the_providers_new_keys_are_found_and_its_old_ones_dropped(broker, issuer, monkeypatch):
    monkeypatch.setattr("broker.identity.oidc.RETRY_MS", 0)
    old = token(issuer)
    assert ask(broker, old).status_code == 200
    httpx2.post(f"{issuer}/new-keys", trust_env=False)
    assert [ask(broker, bearer).status_code for bearer in (token(issuer), old)] == [200, 401]


def test_a_provider_that_fails_lets_nobody_in_but_keys_still_work(start, issuer):
    broker = start(oidc={"issuer": f"{issuer}/wrong", "audience": AUDIENCE})
    assert [ask(broker, bearer).status_code for bearer in (token(issuer), broker.key("app"))] == [503, 200]


@pytest.mark.parametrize(
    ("claims", "status"),
    [
        ({"xms_edov": True}, 200),
        ({"xms_edov": "1"}, 200),
        ({"xms_edov": False}, 401),
        ({"xms_edov": "0"}, 401),
        ({"xms_edov": True, "email_verified": False}, 401),
    ],
)
def test_entra_marks_a_verified_address_in_its_own_way(start, issuer, claims, status):
    broker = start(oidc={"issuer": issuer, "audience": AUDIENCE, "subject_claim": "email"})
    assert ask(broker, token(issuer, email="a@acme.example", **claims)).status_code == status


def test_entras_other_mark_for_groups_that_are_left_out_is_refused_too(broker, issuer):
    assert "leaves out the groups" in ask(broker, token(issuer, hasgroups=True)).json()["detail"]


def cognito_token(issuer, **changes):
    claims = {
        "iss": issuer,
        "sub": "1",
        "exp": clock.now_ms() // 1000 + 600,
        "token_use": "access",
        "client_id": "ours",
    }
    claims = {name: value for name, value in (claims | changes).items() if value is not None}
    return httpx2.post(f"{issuer}/sign", json=claims | {"cognito:groups": ["Desk"]}, trust_env=False).text


def test_a_cognito_access_token_names_its_client_in_place_of_an_audience(start, issuer):
    groups = {"groups_claim": "cognito:groups", "groups": {"Desk": "team:support"}}
    broker = start(oidc={"issuer": issuer, "audience": "ours"} | groups)
    assert ask(broker, cognito_token(issuer)).json()["roles"] == ["team:support"]
    for wrong in (
        *({"client_id": client} for client in ("theirs", "our", None, ["ours"])),
        *({"aud": audience} for audience in ("urn:another-service", "", [])),
        *({"token_use": use} for use in ("id", None)),
        {"iss": "https://another.example"},
        {"exp": 1},
    ):
        assert ask(broker, cognito_token(issuer, **wrong)).status_code == 401, wrong


async def test_an_access_token_does_not_pass_for_a_sign_ins_id_token(issuer):
    with pytest.raises(BrokerError, match="aud"):
        await OidcProvider(OidcConfig(issuer=issuer, audience="ours")).verify(cognito_token(issuer), "ours")


@pytest.mark.parametrize(
    ("secret", "methods", "basic", "in_form"),
    [
        ("made-up-secret", None, True, set()),
        ("made-up-secret", ["client_secret_post", "client_secret_basic"], True, set()),
        ("made-up-secret", ["client_secret_post"], False, {"client_id", "client_secret"}),
        (None, ["client_secret_basic", "none"], False, {"client_id"}),
    ],
)
async def test_the_token_request_names_the_client_in_one_way_only(secret, methods, basic, in_form, caplog):
    """Okta refuses a request that does so twice."""
    with Receiver((401, {}, b'{"error": "invalid_client", "error_description": "It is disabled."}')) as endpoint:
        config = OidcConfig(issuer=endpoint.url, audience=AUDIENCE, client_id="console", client_secret=secret)
        document = {"token_endpoint": endpoint.url, "token_endpoint_auth_methods_supported": methods}
        provider = SimpleNamespace(config=config, verify=None, discovery=AsyncMock(return_value=document))
        with pytest.raises(BrokerError):
            await SignInAttempt(provider, "attempt", "https://broker.example/sign-in/callback").confirm("code")
    [(headers, body)] = endpoint.received
    assert "authorization" in headers if basic else "authorization" not in headers
    assert parse_qs(body.decode()).keys() == {"grant_type", "code", "code_verifier", "redirect_uri"} | in_form
    assert caplog.records[-1].error == "invalid_client: It is disabled."
