import pytest

from broker import outbound
from broker.errors import BrokerError
from broker.identity import Caller
from broker.scope import CallScope
from tests.support import items
from tests.support.receiver import Receiver

ANY_HOST = "p, app, connect, host/*, allow\n"
LOOPBACK = "p, app, connect, host/127.0.0.1, allow\n"


def as_app(broker, function, *args, **options):
    scope = CallScope.of_caller(broker.services.runtime_ref, Caller("app"))
    return broker.run(function(broker.services.store, scope, *args, **options))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "LOCALHOST.", "2130706433", "[::ffff:127.0.0.1]"])
def test_a_wildcard_does_not_reach_a_private_address_by_any_spelling(start, host):
    broker = start(ANY_HOST)
    with Receiver() as listener, pytest.raises(BrokerError, match="private address") as refusal:
        as_app(broker, outbound.request, "GET", f"http://{host}:{listener.port}/")
    assert (refusal.value.status, listener.received) == (403, [])
    assert [entry["effect"] for entry in items(broker.client("admin"), "/v1/audit", action="connect")] == ["deny"]


def test_a_name_leads_only_to_its_permitted_addresses(start):
    with Receiver((200, {}, b"x" * 100)) as listener:
        broker = start(ANY_HOST + LOOPBACK)
        assert as_app(broker, outbound.permitted_addresses, "localhost", listener.port) == ["127.0.0.1"]
        reply = as_app(broker, outbound.request, "GET", f"http://localhost:{listener.port}/", max_bytes=10)
        assert (reply.body, reply.truncated) == (b"x" * 10, True)

        broker = start(
            "p, app, connect, host/localhost, allow\np, *, connect, host/127.*, deny\np, *, connect, host/::1, deny"
        )
        with pytest.raises(BrokerError, match="deny"):
            as_app(broker, outbound.permitted_addresses, "localhost", listener.port)


def test_every_redirect_is_judged_and_credentials_stay_behind(start):
    with Receiver() as listener, Receiver((302, {"Location": listener.url}, b"")) as mock:
        broker = start(f"p, app, connect, host/127.0.0.1, allow, host.port == {mock.port}")
        with pytest.raises(BrokerError) as refusal:
            as_app(broker, outbound.request, "GET", mock.url)
        assert (refusal.value.status, len(mock.received), listener.received) == (403, 1, [])

        reply = as_app(start(LOOPBACK), outbound.request, "GET", mock.url, headers={"Authorization": "made-up"})
        assert reply.url == listener.url
        assert "authorization" not in listener.received[0][0]


def test_a_redirect_loop_ends(start):
    with Receiver((302, {"Location": "/again"}, b"")) as mock, pytest.raises(BrokerError, match="redirects more"):
        as_app(start(LOOPBACK), outbound.request, "GET", mock.url)
