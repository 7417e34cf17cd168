"""GitHub, against its own OpenAPI description and its own examples of events."""

import json
import re
from contextlib import asynccontextmanager

import jsonschema
import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from broker.config.integrations import ForgeConfig
from broker.forges.base import ForgeError
from broker.forges.events import Account, CiFailed, Issue, Labelled, PullChanged, Reviewed, Said
from broker.forges.github import GitHub
from tests.support import ROOT, need
from tests.support.relay import server_tls

PUBLISHED = ROOT / "tests/support/github/node_modules/@octokit"
KEY = rsa.generate_private_key(65537, 2048)
PEM = KEY.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
)
REPO = "octocat/hello-world"


def published(path):
    need(None if PUBLISHED.exists() else "Run `npm ci` in tests/support/github.")
    return json.loads((PUBLISHED / path).read_bytes())


def github(**settings):
    return GitHub("hub", ForgeConfig.model_validate({"type": "github", "for": ["*"]} | settings))


@asynccontextmanager
async def described(name, seen, refuse=lambda request, body: None):
    """Takes only what the description allows, and answers with its example."""
    spec = published(f"openapi/generated/{name}.json")

    def whole(part):
        return spec["components"][part["$ref"].split("/")[2]][part["$ref"].split("/")[3]] if "$ref" in part else part

    async def answer(request):
        path, method = request.path.removeprefix("/api/v3"), request.method.lower()
        fitting = [each for each in spec["paths"] if re.fullmatch(re.sub(r"\{.*?\}", "[^/]+", each), path)]
        operation = spec["paths"][min(fitting, key=lambda each: each.count("{"))][method]
        assert set(request.query) <= {whole(each)["name"] for each in operation.get("parameters", ())}
        if body := await request.json() if request.can_read_body else None:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            jsonschema.validate(body, schema | {"additionalProperties": False, "components": spec["components"]})
        seen.append((operation["operationId"], request.headers["Authorization"].removeprefix("Bearer "), body))
        if (refusal := refuse(request, body)) is not None:
            return refusal
        status, reply = min(operation["responses"].items())
        if status == "302":
            return web.Response(status=302, headers={"Location": f"http://localhost:{request.url.port}/log"})
        example = next(iter(whole(reply)["content"]["application/json"]["examples"].values()))
        return web.json_response(whole(example)["value"], status=int(status))

    async def log(request):
        return web.Response(text=f"credential: {request.headers.get('Authorization')}")

    app = web.Application()
    app.add_routes([web.get("/log", log), web.route("*", "/api/v3/{path:.*}", answer)])
    async with TestServer(app) as server:
        yield str(server.make_url("")).rstrip("/")


@pytest.mark.parametrize("name", ["api.github.com", "ghes-3.19"])
async def test_every_call_is_one_that_github_describes(name):
    seen, failed = [], web.json_response({"jobs": [{"id": 1, "name": "unit", "conclusion": "failure"}]})
    async with described(name, seen, lambda request, _: failed if request.path.endswith("/jobs") else None) as url:
        forge = github(url=url, app_id=1234, private_key=PEM.decode())
        opened = await forge.open_pull(
            REPO, "broker/1", await forge.default_branch(REPO), "Title", "Text", is_draft=True
        )
        assert (opened.number, opened.state, opened.branch) == (1347, "merged", "new-topic")
        assert opened == await forge.pull(REPO, 1347) == await forge.find_pull(REPO, "broker/1", "master")
        assert await forge.may_write(REPO, Account("1", "octocat"))
        assert not await forge.may_write(REPO, Account("2", "octocat"))
        assert [comment.text for comment in await forge.comments(REPO, 1)] == ["Me too"]
        await forge.comment(REPO, 1, "Text")
        await forge.edit_comment(REPO, 1, "Text")
        review = Reviewed(Issue(REPO, 1, "", "", True), Account("1", "octocat"), "", 80)
        assert "file1.txt" in (await forge.remarks_of(review))[0]
        assert await forge.failed_logs(REPO, 1) == ["The log of unit ends:\ncredential: None"]
        await forge.token(REPO, to_write=False)
    as_app = [(token, body) for operation, token, body in seen if operation.startswith("apps/")]
    assert {jwt.decode(token, KEY.public_key(), ["RS256"])["iss"] for token, _ in as_app} == {"1234"}
    only_this = {"repositories": ["hello-world"]}
    assert [body for _, body in as_app if body] == [only_this, only_this | {"permissions": {"contents": "read"}}]
    assert {token[:4] for operation, token, _ in seen if not operation.startswith("apps/")} == {"ghs_"}


async def test_a_rate_limit_may_pass_and_a_plan_without_drafts_gets_a_title():
    def refuse(request, body):
        if request.method == "GET":
            return web.json_response(
                {"message": "API rate limit exceeded"}, status=403, headers={"x-ratelimit-remaining": "0"}
            )
        errors = [{"resource": "PullRequest", "message": "Draft pull requests are not supported in this repository."}]
        return (
            web.json_response({"message": "Validation Failed", "errors": errors}, status=422)
            if body.get("draft")
            else None
        )

    async with described("api.github.com", seen := [], refuse) as url:
        forge = github(url=url, token="made-up-forge-token")
        await forge.open_pull(REPO, "broker/1", "main", "Title", "Text", is_draft=True)
        assert seen[-1][2]["title"] == "Draft: Title"
        with pytest.raises(ForgeError) as refused:
            await forge.pull(REPO, 1)
    assert refused.value.status == 503


def test_the_address_of_the_api():
    urls = ("https://github.com", "https://acme.ghe.com", "https://git.acme.example/")
    assert [github(url=url, token="made-up-forge-token").api_url for url in urls] == [
        "https://api.github.com",
        "https://api.acme.ghe.com",
        "https://git.acme.example/api/v3",
    ]


def test_every_example_of_an_event_is_read_or_passed_over():
    forge, found = github(token="made-up-forge-token"), {}
    for kind in published("webhooks-examples/api.github.com/index.json"):
        # None of them is of a failure.
        for body in json.loads(json.dumps(kind["examples"]).replace('"success"', '"failure"')):
            if event := forge.event({"x-github-event": kind["name"]}, body):
                found[kind["name"], body.get("action")] = type(event)
    assert found == {
        ("issues", "opened"): Said,
        ("issues", "labeled"): Labelled,
        ("issue_comment", "created"): Said,
        ("pull_request", "opened"): Said,
        ("pull_request", "labeled"): Labelled,
        ("pull_request", "closed"): PullChanged,
        ("pull_request", "reopened"): PullChanged,
        ("pull_request_review", "submitted"): Reviewed,
        ("status", None): CiFailed,
        ("check_run", "completed"): CiFailed,
        ("workflow_run", "completed"): CiFailed,
    }


async def test_a_companys_own_certificate_is_trusted_with_ssl_cert_file(tmp_path, monkeypatch):
    async def repository(request):
        return web.json_response({"default_branch": "trunk"})

    tls, certificate = server_tls(tmp_path, "code.test")
    (app := web.Application()).router.add_get(f"/api/v3/repos/{REPO}", repository)
    await (server := TestServer(app)).start_server(ssl=tls)
    async with server:
        forge = github(url=f"https://127.0.0.1:{server.port}", token="made-up-forge-token")
        with pytest.raises(ForgeError, match="certificate"):
            await forge.default_branch(REPO)
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert await forge.default_branch(REPO) == "trunk"
