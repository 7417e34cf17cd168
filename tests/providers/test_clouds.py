"""What the broker sends to each cloud, beside what that cloud's official SDK sends to the same mock."""

import json
import subprocess
import sys
from base64 import b64decode
from datetime import UTC, datetime, timedelta
from itertools import count

import anthropic
import openai
import pytest
from botocore.credentials import RefreshableCredentials
from google import genai
from google.oauth2.credentials import Credentials
from openai.providers import bedrock, vertex

from broker.providers.endpoints.eventstream import EventStream
from broker.testing import fails, says
from tests.support import PRICE, assert_nothing_held, billed, ledger, total
from tests.support.clouds import AWS, AZURE, KEY, Cloud, certificate, frame

MESSAGES = [{"role": "user", "content": "Grüß dich"}]
CALL = {"model": "fast", "max_tokens": 50, "messages": MESSAGES}
ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1b2c3"
BEDROCK = {"cloud": "bedrock", "region": "us-east-1"}
VERTEX = {"cloud": "vertex", "region": "europe-west1", "project": "acme"}
SIGNED = {"aws_access_key": AWS["access_key_id"], "aws_secret_key": AWS["secret_access_key"]}
SIGNED |= {"aws_session_token": AWS["session_token"], "aws_region": "us-east-1"}
MEANINGFUL = ("content-type", "anthropic-version", "anthropic-beta", "api-key", "x-api-key", "x-amz-security-token")


@pytest.fixture
def on(start, cloud):
    def on(api, name="scripted-1", path="", **settings):
        providers = {"it": {"api": api, "base_url": cloud.url + path, "retries": 0} | settings}
        return start(
            providers=providers, models={"fast": {"provider": "it", "name": name, "price": PRICE}}, executors={}
        )

    return on


@pytest.fixture
def account(cloud, tmp_path):
    return {"file": cloud.service_account(tmp_path / "account.json")}


def key_of(broker):
    return broker.client("app").headers["authorization"].removeprefix("Bearer ")


def comparable(got):
    body, authorization = got.body, got.headers.get("authorization", "")
    if "count-tokens" in got.target and "input" in body and "invokeModel" in body["input"]:
        body = json.loads(b64decode(body["input"]["invokeModel"]["body"]))
    headers = {name: got.headers.get(name) for name in MEANINGFUL}
    who = got.scope if authorization.startswith("AWS4") else authorization
    return got.target.removesuffix("?beta=true"), headers, who, body


def assert_same(cloud, broker, use, ours, theirs, name):
    """`use` makes the same calls through the broker and straight to the cloud."""
    answers = use(ours, "fast")
    sent, cloud.received = cloud.received, []
    assert total(ledger(broker)) == billed(cloud.provider) > 0
    assert answers == use(theirs, name)
    assert [comparable(got) for got in sent] == [comparable(got) for got in cloud.received]


def use_claude(client, model, counts=True):
    call = CALL | {"model": model}
    answers = [client.messages.create(**call).content[0].text]
    events = client.beta.messages.create(**call, stream=True, betas=["one-2026-01-01", "two-2026-01-01"])
    answers += [event.type for event in events]
    return answers + ([client.messages.count_tokens(model=model, messages=MESSAGES).input_tokens] if counts else [])


def use_responses(client, model):
    call = {"model": model, "input": "Hello", "max_output_tokens": 50}
    return [
        client.responses.create(**call).output_text,
        *(e.type for e in client.responses.create(**call, stream=True)),
    ]


def use_chat(client, model):
    return client.chat.completions.create(model=model, messages=MESSAGES, max_completion_tokens=50).choices[0].message


def claude_at(broker):
    return anthropic.Anthropic(base_url=f"{broker.url}/llm", api_key=key_of(broker))


def openai_at(broker):
    return openai.OpenAI(base_url=f"{broker.url}/llm/v1", api_key=key_of(broker))


@pytest.mark.parametrize("name", ["us.anthropic.claude-sonnet-4-5-20250929-v1:0", ARN])
@pytest.mark.parametrize("is_signed", [True, False])
def test_claude_on_bedrock(on, cloud, name, is_signed):
    broker = on("anthropic", name, **BEDROCK, **({"credentials": AWS} if is_signed else {"api_key": KEY}))
    theirs = anthropic.AnthropicBedrock(
        base_url=cloud.url, **(SIGNED if is_signed else {"api_key": KEY, "aws_region": "us-east-1"})
    )
    assert_same(cloud, broker, use_claude, claude_at(broker), theirs, name)


def test_claude_at_the_mantle_host(on, cloud):
    broker = on("anthropic", path="/bedrock-mantle/anthropic", **BEDROCK, credentials=AWS)
    theirs = anthropic.AnthropicBedrockMantle(base_url=f"{cloud.url}/bedrock-mantle/anthropic", **SIGNED)
    assert_same(cloud, broker, use_claude, claude_at(broker), theirs, "scripted-1")


@pytest.mark.parametrize(("api", "use"), [("openai-responses", use_responses), ("openai-chat", use_chat)])
def test_openai_on_bedrock(on, cloud, api, use):
    broker = on(api, **BEDROCK, credentials=AWS)
    provider = bedrock(endpoint="runtime", region="us-east-1", base_url=f"{cloud.url}/openai/v1", **AWS)
    assert_same(cloud, broker, use, openai_at(broker), openai.OpenAI(provider=provider), "scripted-1")


def test_claude_on_vertex(on, cloud, account):
    broker = on("anthropic", name := "claude-sonnet-4-5@20250929", **VERTEX, credentials=account)
    theirs = anthropic.AnthropicVertex(
        base_url=f"{cloud.url}/v1", region="europe-west1", project_id="acme", access_token="made-up-token-0"
    )
    assert_same(cloud, broker, use_claude, claude_at(broker), theirs, name)


def test_gemini_on_vertex(on, cloud, account):
    def use(client, model):
        call = {"model": model, "contents": "Hello", "config": {"max_output_tokens": 50}}
        texts = [chunk.text for chunk in client.models.generate_content_stream(**call)]
        counted = client.models.count_tokens(model=model, contents="Hello").total_tokens
        return client.models.generate_content(**call).text, texts, counted

    broker = on("gemini", **VERTEX, credentials=account)
    ours = genai.Client(api_key=key_of(broker), http_options={"base_url": f"{broker.url}/llm"})
    where = {"project": "acme", "location": "europe-west1", "http_options": {"base_url": cloud.url}}
    theirs = genai.Client(vertexai=True, credentials=Credentials("made-up-token-0"), **where)
    assert_same(cloud, broker, use, ours, theirs, "scripted-1")


def test_responses_on_vertex(on, cloud, account):
    broker = on("openai-responses", **VERTEX, credentials=account)
    address = f"{cloud.url}/v1/projects/acme/locations/europe-west1/publishers/openai/v1"
    theirs = openai.OpenAI(provider=vertex(base_url=address, token_provider=lambda: "made-up-token-0"))
    assert_same(cloud, broker, use_responses, openai_at(broker), theirs, "scripted-1")


@pytest.mark.parametrize("path", ["", "/openai/v1/", "/anthropic"])
def test_one_azure_resource_serves_openai_and_claude(on, cloud, path):
    broker = on(["openai-responses", "anthropic"], path=path, cloud="azure", api_key=KEY)
    theirs = anthropic.AnthropicFoundry(base_url=f"{cloud.url}/anthropic", api_key=KEY)
    assert_same(cloud, broker, use_claude, claude_at(broker), theirs, "scripted-1")
    cloud.received.clear()
    use_responses(openai_at(broker), "fast")
    use_responses(openai.OpenAI(base_url=f"{cloud.url}/openai/v1", api_key=KEY), "scripted-1")
    assert [*map(comparable, cloud.received[:2])] == [*map(comparable, cloud.received[2:])]


def test_azures_dated_api(on, cloud):
    query = {"api-version": "2024-10-21"}
    broker = on("openai-chat", path="/openai/deployments/scripted-1", cloud="azure", api_key=KEY, query=query)
    theirs = openai.AzureOpenAI(azure_endpoint=cloud.url, api_key=KEY, api_version="2024-10-21")
    assert_same(cloud, broker, use_chat, openai_at(broker), theirs, "scripted-1")


def post(broker, **fields):
    return broker.client("app").post("/llm/v1/messages", json=CALL | fields)


@pytest.mark.parametrize("settings", [BEDROCK, VERTEX])
def test_the_first_api_version_has_the_clouds_own_name(on, cloud, settings):
    assert post(on("anthropic", **settings, api_key=KEY)).status_code == 200
    assert cloud.received[0].body["anthropic_version"] in ("bedrock-2023-05-31", "vertex-2023-10-16")
    assert cloud.received[0].body["anthropic_version"].startswith(settings["cloud"])


def test_headers_and_query_are_sent_and_signed(on, cloud):
    extras = {"headers": {"X-Org": "acme", "Anthropic-Beta": "ours"}, "query": {"team": "a b/c", "n": 1}}
    broker = on("anthropic", **BEDROCK, credentials=AWS, **extras)
    assert broker.client("app").post("/llm/v1/messages", json=CALL, headers={"anthropic-beta": "theirs"}).is_success
    (got,) = cloud.received
    assert (got.target, got.headers["x-org"]) == ("/model/scripted-1/invoke?team=a%20b%2Fc&n=1", "acme")
    assert got.body["anthropic_beta"] == ["ours", "theirs"]


def test_a_secret_header_is_masked_in_a_providers_error(on, cloud):
    broker = on(
        "anthropic", cloud="azure", api_key=KEY, headers={"Gateway-Key": "s3cr3t-0123456789", "Day": "2026-01-05"}
    )
    cloud.refusal = 400, {"message": "s3cr3t-0123456789 on 2026-01-05"}
    assert post(broker).json()["message"] == "[redacted] on 2026-01-05"


@pytest.mark.parametrize("page", ["<html>No such page</html>", ""])
def test_a_proxys_error_page_reaches_the_caller_in_its_own_format(on, cloud, page):
    broker = on("anthropic", cloud="azure", api_key=KEY)
    cloud.refusal = 404, page.encode()
    error = post(broker).json()["error"]
    assert error["type"] == "not_found_error" and error["message"].endswith(f"answered 404: {page}")


def test_a_fetched_token_is_masked_in_a_providers_error(on, cloud, account):
    broker = on("anthropic", **VERTEX, credentials=account)
    assert post(broker).is_success
    token = cloud.received[0].headers["authorization"].removeprefix("Bearer ")
    cloud.refusal = 403, {"message": f"{token} may not do that"}
    assert post(broker).json()["message"] == "[redacted] may not do that"


@pytest.mark.parametrize("name", ["vertex", "azure"])
def test_a_token_is_kept_while_it_lasts_and_renewed_when_it_does_not(on, cloud, account, monkeypatch, tmp_path, name):
    monkeypatch.setattr("broker.providers.endpoints.credentials.REUSE_S", -1)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", pem := certificate(tmp_path / "loopback.pem"))
    with Cloud(cloud.provider, pem) as entra:
        entra.tokens = cloud.tokens
        azure = {"cloud": "azure", "credentials": AZURE | {"authority": entra.url}}
        for life_s, different in (3600, 1), (5, 3):
            cloud.token_life_s = entra.token_life_s = life_s
            cloud.received.clear()
            # Microsoft's library otherwise waits half a minute between two requests for a token.
            monkeypatch.setattr("azure.identity._internal.utils.DEFAULT_TOKEN_REFRESH_RETRY_DELAY", 0, raising=False)
            broker = on("anthropic", **(azure if name == "azure" else VERTEX | {"credentials": account}))
            assert [post(broker).status_code for _ in range(3)] == [200] * 3
            assert len({got.headers["authorization"] for got in cloud.received}) == different
        assert all(asked["scope"] == "https://ai.azure.com/.default" for asked in entra.token_requests)


def test_a_roles_credentials_are_renewed(on, cloud, monkeypatch):
    def assume_role(numbers=count()):  # noqa: B008
        key_id = f"ASIAMADEUP{next(numbers)}"
        cloud.aws_secrets[key_id] = secret = f"made-up-{key_id}"
        expiry = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        return {"access_key": key_id, "secret_key": secret, "token": "made-up", "expiry_time": expiry}

    role = RefreshableCredentials.create_from_metadata(assume_role(), assume_role, "made-up")
    monkeypatch.setattr("botocore.session.Session.get_credentials", lambda _: role)
    monkeypatch.setattr("broker.providers.endpoints.credentials.REUSE_S", -1)
    broker = on("anthropic", **BEDROCK)
    assert [post(broker).status_code for _ in range(2)] == [200, 200]
    assert len({got.headers["authorization"].split("/")[0] for got in cloud.received}) == 2


@pytest.mark.parametrize("settings", [VERTEX | {"credentials": {"file": "missing.json"}}, {"cloud": "azure"}])
def test_a_call_with_no_credentials_is_not_sent_and_is_free(on, cloud, settings):
    broker = on("anthropic", **settings)
    refused = post(broker)
    assert (refused.status_code, "missing.json" in refused.text, cloud.received, ledger(broker)) == (424, False, [], [])
    assert_nothing_held(broker)


def test_a_refused_signature_is_the_brokers_fault_and_shows_no_token(on):
    refused = post(on("anthropic", **BEDROCK, credentials=AWS | {"secret_access_key": "made-up-and-wrong"}))
    assert (refused.status_code, "Canonical" in refused.text) == (424, False)


def test_bedrocks_ways_of_throttling_are_rate_limits(on, cloud, provider):
    broker = on("anthropic", **BEDROCK, api_key=KEY)
    provider.script = [fails(429, "Slow.", inside_200=True)]
    assert post(broker, stream=True).status_code == 429
    with pytest.raises(anthropic.APIStatusError, match="throttlingException"):
        theirs = anthropic.AnthropicBedrock(base_url=cloud.url, api_key=KEY, aws_region="us-east-1")
        list(theirs.messages.create(**CALL, stream=True))
    provider.script = [says("Fine.")]
    cloud.refusal = 400, {"message": "Too many."}, {"x-amzn-ErrorType": "ServiceQuotaExceededException:http://internal"}
    assert (post(broker).status_code, ledger(broker)) == (429, [])


def test_frames_are_read_however_they_are_cut_and_damage_is_noticed():
    events = [b'{"type": "ping"}', '{"type": "content_block_delta", "text": "é"}'.encode()]
    data, stream = b"".join(map(frame, events)), EventStream()
    assert [found for at in range(len(data)) for _, found in stream.events(data[at : at + 1])] == events
    for at in 2, 40:
        with pytest.raises(ValueError, match="damaged"):
            list(EventStream().events(data[:at] + b"\xff" + data[at + 1 :]))


def test_start_up_imports_no_cloud_library(cloud):
    providers = {"a": BEDROCK, "b": VERTEX, "c": {"cloud": "azure", "base_url": cloud.url}}
    config = {"providers": {name: settings | {"api": "anthropic"} for name, settings in providers.items()}}
    script = f"""
import sys, broker.app, broker.config, broker.providers.deployments as deployments
deployments.load_models(broker.config.Config.model_validate({config}))
print([name for name in ("botocore", "google.auth", "azure.identity", "msal") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
