"""The weekly digest and the alert on a jump, by webhook, Slack and mail."""

import socket
import ssl
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from email import message_from_bytes, policy

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from broker.config.load import load_config
from broker.config.operations import TargetConfig
from broker.ledger import rows
from broker.ledger.rows import LedgerRow
from broker.notifications import mail
from broker.store import write_once
from broker.util import clock
from broker.util.money import NANO
from tests.notifications.test_notifications import SECRET
from tests.support import eventually, items
from tests.support.receiver import Receiver
from tests.support.relay import mutual_tls

MONDAY = datetime(2027, 1, 18, 9, tzinfo=UTC)


@pytest.fixture(autouse=True)
def monday(monkeypatch):
    real, shift = clock.now_ms, clock.to_ms(MONDAY) - clock.now_ms()
    monkeypatch.setattr(clock, "now_ms", lambda: real() + shift)
    monkeypatch.setattr("broker.notifications.spend.INTERVAL_S", 0.05)


def spend(broker, *charges):
    """Each is a team, how many hours ago, and dollars."""
    made = [
        LedgerRow(
            clock.to_ms(MONDAY - timedelta(hours=ago)), "model", "metered", "app", team, model="fast", cost=usd * NANO
        )
        for team, ago, usd in charges
    ]
    write_once(load_config(broker.config_path), lambda db: [rows.append(db, row) for row in made])


@contextmanager
def mail_server(**tls):
    class Inbox(list):
        async def handle_RCPT(self, server, session, envelope, address, options):
            if address.startswith("gone"):
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            self.append(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

    def check(server, session, envelope, mechanism, given):
        return AuthResult(success=tuple(given) == (b"broker", b"made@up-password"), handled=False)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"authenticator": check, "auth_required": True, "auth_require_tls": False} | tls
    controller = Controller(inbox := Inbox(), hostname="127.0.0.1", port=port, **options)
    controller.start()
    yield f"smtp://broker:made%40up-password@127.0.0.1:{port}", inbox
    controller.stop()


def test_each_target_that_asks_for_it_gets_last_weeks_digest_once(start):
    with Receiver() as hook, Receiver() as slack, Receiver() as usual, mail_server() as (url, inbox):
        wanted = {"topics": ["spend.digest"]}
        email = wanted | {"url": url, "format": "email", "from": "broker@acme.example"}
        targets = {
            "hook": wanted | {"url": hook.url, "secret": SECRET, "timezone": "Europe/Berlin"},
            "sales": wanted | {"url": slack.url, "format": "slack", "teams": ["sales"]},
            "mail": email | {"to": ["cfo@acme.example"]},
            "wrong": email | {"to": ["gone@acme.example"]},
            "usual": {"url": usual.url, "format": "slack"},
        }
        broker = start(notifications=targets, public_url="http://broker.example")
        # The second is Sunday night in UTC, and already Monday in Berlin.
        spend(
            broker, ("support", 48, 1200), ("support", 9.5, 7), ("sales", 72, 30), ("sales", 240, 20), ("sales", 1, 5)
        )
        eventually(lambda: hook.messages and slack.messages and inbox)
        broker.stop()
        broker.start()
        [failed] = eventually(lambda: [m for m in items(broker.client("admin"), "/v1/notifications") if m["attempts"]])
    assert (failed["last_error"], failed["next_attempt_at"]) == ("The mail server refused gone@acme.example.", None)
    assert {(m["data"]["first_day"], m["data"]["cost_usd"]) for m in hook.messages} == {("2027-01-11", "1230.00")}
    assert len({headers["webhook-id"] for headers, _ in hook.received}) == 1
    assert slack.messages[0]["text"].startswith("Spend from 2027-01-11 to 2027-01-17: $30.00 ($20.00 the week before)")
    assert "support" not in slack.messages[0]["text"] and usual.received == []
    assert inbox[0]["Subject"].startswith("Harness Broker: Spend from 2027-01-11 to 2027-01-17: $1,237.00")
    assert "http://broker.example/spend?first=2027-01-11&last=2027-01-17&tz=UTC" in inbox[0].get_content()


def test_a_jump_is_told_once_and_a_usual_monday_or_a_small_sum_is_none(start):
    with Receiver() as slack:
        broker = start(notifications={"ops": {"url": slack.url, "format": "slack", "topics": ["spend.jump"]}})
        steady = [("steady", 24 * days, 50) for days in (0, 3, 7)]
        spend(
            broker, *steady, ("small", 72, 1), ("small", 1, 9), ("sales", 72, 10), ("sales", 96, 20), ("sales", 1, 45)
        )
        eventually(lambda: slack.messages)
        spend(broker, ("sales", 1, 100), ("new", 1, 10))
        eventually(lambda: len(slack.messages) > 1 and not items(broker.client("admin"), "/v1/notifications"))
    assert [message["text"] for message in slack.messages] == [
        "Team sales has spent $45.00 on 2027-01-18. A usual day is $15.00.",
        "Team new has spent $10.00 on 2027-01-18. A usual day is $0.00.",
    ]


@pytest.mark.parametrize(
    ("scheme", "offers", "is_trusted", "error"),
    [
        ("smtp", "tls_context", True, None),
        ("smtps", "ssl_context", True, None),
        ("smtp", "tls_context", False, "certificate verify failed"),
        ("smtp", None, True, "STARTTLS extension not supported"),
    ],
)
def test_mail_to_another_machine_goes_only_over_verified_tls(tmp_path, monkeypatch, scheme, offers, is_trusted, error):
    monkeypatch.setattr(mail, "LOOPBACK", ())
    context, files = mutual_tls(tmp_path, "localhost")
    context.verify_mode = ssl.CERT_NONE
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", files["ca"])
    with mail_server(**{offers: context} if offers else {}) as (url, inbox):
        url = url.replace("127.0.0.1", "localhost").replace("smtp", scheme)
        target = TargetConfig.model_validate(
            {"format": "email", "url": url, "from": "a@b.example", "to": ["c@b.example"]}
        )
        failure, _ = mail.send(target, "msg_1", "Zoë asks for more.\nBcc: d@b.example", 30)
    assert error in failure if error else failure is None
    assert [(m["Subject"], m["Bcc"]) for m in inbox] == (
        [] if error else [("Harness Broker: Zoë asks for more.", None)]
    )
