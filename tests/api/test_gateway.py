"""What Claude Code and `broker launch` are told. tests/laptop has the real agents."""

import pytest

from tests.support import PRICE
from tests.support.sign_in import bearer, browser, oauth, sign_in_device


@pytest.fixture
def broker(start, provider):
    def model(provider, name, **more):
        return {"provider": provider, "name": name, "price": PRICE, **more}

    models = {
        "vectors": model("chat", "text-embedding-3-small"),
        "fast": model("chat", "scripted-1"),
        "big": model("anthropic", "claude-opus-5-6"),
        "usual": model("anthropic", "claude-sonnet-4-6"),
        "small": model("chat", "scripted-2", aliases=["claude-haiku-*", "gemini-*"]),
    }
    providers = {"chat": provider.config("openai-chat"), "anthropic": provider.config("anthropic")}
    return start("p, other, call, model/big, deny\n", providers=providers, models=models)


def test_each_agent_is_given_the_nearest_model_that_policy_allows(broker):
    def offer(agent, by="app"):
        return broker.client(by).get(f"/managed/agents/{agent}").json()

    defaults = [offer(agent)["model"] for agent in ("claude", "codex", "gemini", "pi")]
    assert defaults == ["claude-opus-5-6", "fast", "small", "fast"]
    assert offer("claude")["families"] == {"opus": "claude-opus-5-6", "sonnet": "claude-sonnet-4-6", "haiku": "small"}
    assert offer("claude", "other")["families"]["opus"] == "claude-sonnet-4-6"
    assert list(offer("pi", "other")["models"]) == ["fast", "usual", "small"]


def test_the_hooks_token_stays_the_same_and_opens_only_the_hook_of_a_live_sign_in(broker):
    tokens, client = sign_in_device(broker, browser(broker, "app")), broker.client("other")
    served = client.get("/managed/settings", headers=bearer(tokens)).json()
    tokens = oauth(broker, "token", grant_type="refresh_token", refresh_token=tokens["refresh_token"]).json()
    assert client.get("/managed/settings", headers=bearer(tokens)).json() == served
    [hook] = served["settings"]["hooks"]["PreToolUse"][0]["hooks"]

    def ask():
        return client.post(hook["url"], headers=hook["headers"], json={"tool_name": "Bash"}).status_code

    assert ask() == 200
    assert {client.get(path, headers=hook["headers"]).status_code for path in ("/v1/me", "/llm/v1/models")} == {401}
    oauth(broker, "revoke", token=tokens["access_token"])
    assert ask() == 401
