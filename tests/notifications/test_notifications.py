import pytest
from standardwebhooks import Webhook

from broker.notifications import notify
from broker.telemetry.metrics import REGISTRY
from broker.testing import says
from tests.support import ended, eventually, items, submit
from tests.support.receiver import Receiver

SECRET = "whsec_" + "bWFkZS11cC0x" * 4
LOOPBACK = "p, app, connect, host/127.0.0.1, allow\n"
HELD = "p, *, submit, kind/held, ask\n"


def test_a_tasks_webhook_is_signed_and_sent_again_after_a_failure_and_a_restart(start):
    with Receiver((500, {}, b""), (204, {}, b"")) as receiver:
        broker = start(LOOPBACK)
        task = submit(broker, webhook=receiver.url)
        eventually(lambda: [m for m in items(broker.client("app"), "/v1/notifications") if m["attempts"]])
        assert items(broker.client("other"), "/v1/notifications") == []
        broker.stop()
        broker.start()
        eventually(lambda: not items(broker.client("admin"), "/v1/notifications"))
    (first, _), (headers, body) = receiver.received
    own, others = (broker.client(who).get("/v1/webhook-secret").json()["secret"] for who in ("app", "other"))
    message = Webhook(own).verify(body, headers)
    assert (message["type"], message["data"]) == ("task.ended", task)
    assert first["webhook-id"] == headers["webhook-id"]
    assert own not in (others, broker.client("app").post("/v1/webhook-secret/rotate").json()["secret"])


def test_a_webhook_reaches_no_listener_that_policy_does_not_allow(start):
    with Receiver() as listener, Receiver((307, {"Location": listener.url}, b"")) as mock:
        broker = start(
            f"p, app, connect, host/*, allow\np, app, connect, host/127.0.0.1, allow, host.port == {mock.port}"
        )
        assert broker.client("app").post("/v1/tasks", json={"input": "x", "webhook": listener.url}).status_code == 403
        assert broker.client("app").post("/v1/tasks", json={"input": "x", "webhook": "nowhere"}).status_code == 422
        submit(broker, webhook=mock.url)
        submit(broker, webhook=f"http://localhost:{listener.port}/")
        eventually(
            lambda: [m["next_attempt_at"] for m in items(broker.client("app"), "/v1/notifications")] == [None] * 2
        )
    assert (len(mock.received), listener.received) == (1, [])


def test_a_receiver_that_is_gone_is_not_tried_again(start):
    with Receiver((410, {}, b"")) as receiver:
        broker = start(LOOPBACK)
        submit(broker, webhook=receiver.url)
        [failed] = eventually(lambda: [m for m in items(broker.client("app"), "/v1/notifications") if m["attempts"]])
    assert (failed["next_attempt_at"], failed["last_error"]) == (None, "The receiver answered 410.")


def test_targets_hear_once_of_an_approval_each_in_its_format(start):
    with Receiver() as plain, Receiver() as slack, Receiver() as elsewhere, Receiver() as own:
        targets = {
            "plain": {"url": plain.url, "secret": SECRET},
            "slack": {"url": slack.url, "format": "slack"},
            "sales": {"url": elsewhere.url, "format": "slack", "teams": ["sales"]},
        }
        broker = start(HELD + LOOPBACK, notifications=targets)
        task = submit(broker, kind="held", webhook=own.url)
        approval_id = task["waiting"]["approval_id"]
        broker.client("lead").post(f"/v1/approvals/{approval_id}", json={"decision": "approve"})
        ended(broker, task)
        eventually(lambda: not items(broker.client("admin"), "/v1/notifications"))
    [(headers, body)] = plain.received
    assert Webhook(SECRET).verify(body, headers)["data"]["approval_id"] == approval_id
    assert [approval_id in message["text"] for message in slack.messages] == [True]
    assert elsewhere.received == []
    assert sorted(message["type"] for message in own.messages) == ["task.ended", "task.waiting"]


def test_text_cannot_mention_a_slack_channel(start):
    with Receiver() as slack:
        broker = start(notifications={"ops": {"url": slack.url, "format": "slack"}})
        data = {"executor": "<!channel>"}

        async def announce():
            await broker.services.store.write(notify, broker.services.runtime_ref, "executor.unhealthy", data)

        broker.run(announce())
        assert eventually(lambda: slack.messages)[0]["text"] == "The executor &lt;!channel&gt; is unhealthy."


def test_each_budget_threshold_is_told_once(start, provider, monkeypatch):
    monkeypatch.setattr("broker.notifications.budgets.PAUSE_S", 0.02)
    monkeypatch.setattr("broker.notifications.budgets.RECHECK_S", 0.02)
    provider.script = [says("ok", input_tokens=300_000, output_tokens=0)]
    with Receiver() as receiver:
        target = {"url": receiver.url, "secret": SECRET, "budget_percents": [25, 80]}
        broker = start(notifications={"finance": target}, budgets={"all": {"for": "*", "limit_usd": 1}})
        for told in (1, 1, 2):
            submit(broker)
            eventually(lambda told=told: len(receiver.received) >= told)
    assert [(m["data"]["percent"], float(m["data"]["spent_usd"])) for m in receiver.messages] == [(25, 0.3), (80, 0.9)]


def test_a_message_whose_tries_run_out_is_counted_as_given_up(start, monkeypatch):
    monkeypatch.setattr("broker.journal.outbox.RETRY_AFTER_S", (0,))
    given_up = lambda: REGISTRY.get_sample_value("broker_notifications_total", {"result": "given_up"}) or 0  # noqa: E731
    with Receiver((500, {}, b"")) as receiver:
        target = {"url": receiver.url, "format": "slack", "teams": ["team:support"]}
        broker, before = start(HELD, notifications={"leads": target}), given_up()
        submit(broker, kind="held")
        eventually(lambda: [m for m in items(broker.client("admin"), "/v1/notifications") if not m["next_attempt_at"]])
    assert (len(receiver.received), given_up() - before) == (2, 1)


def test_a_target_is_reached_through_the_environments_proxy(start):
    with Receiver() as proxy:
        target = {"url": "http://chat.invalid/hook", "format": "slack"}
        env = {"http_proxy": f"http://127.0.0.1:{proxy.port}", "no_proxy": ""}
        submit(start(HELD, notifications={"leads": target}, own_process=True, env=env), kind="held")
        assert eventually(lambda: proxy.received)[0][0]["host"] == "chat.invalid"


@pytest.mark.parametrize(
    ("format", "status", "body", "error", "is_retried"),
    [
        ("slack", 400, b"invalid_payload", "400 (invalid_payload)", False),
        ("slack", 403, b"action_prohibited", "403 (action_prohibited)", False),
        ("slack", 404, b"no_service", "404 (no_service)", False),
        ("slack", 429, b"rate_limited", "429 (rate_limited)", True),
        ("slack", 500, b"<h1>/services/T0/B0/secret</h1>", "500", True),
        ("webhook", 404, b"deploying", "404", True),
    ],
)
def test_only_slacks_passing_errors_are_tried_again(start, format, status, body, error, is_retried):
    with Receiver((status, {}, body)) as receiver:
        broker = start(HELD, notifications={"leads": {"url": receiver.url, "format": format, "secret": SECRET}})
        submit(broker, kind="held")
        [failed] = eventually(lambda: [m for m in items(broker.client("admin"), "/v1/notifications") if m["attempts"]])
    assert (failed["last_error"], bool(failed["next_attempt_at"])) == (f"The receiver answered {error}.", is_retried)
