import inspect
import os
import socket
import subprocess
import sys
import threading
from decimal import Decimal

import httpx2
import pytest

from broker.client import AsyncClient, BrokerError, Client, TaskRequest, Unreachable
from broker.errors import SetupError
from broker.util import clock
from tests.support import events_of, items


@pytest.fixture
def broker(open_broker, release):
    yield open_broker()
    release.set()


def test_it_imports_nothing_of_the_server():
    code = "import sys, broker.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"starlette", "uvicorn", "casbin", "broker.store", "broker.config", "broker.app"} & set(loaded)


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {name for name, _ in inspect.getmembers(kind) if not name.startswith("_")}

    assert methods(Client) == methods(AsyncClient)


def test_submit_approve_download_and_spend(broker):
    with Client(broker.url, broker.key("app")) as app, Client(broker.url, broker.key("lead")) as lead:
        task = app.run("Write it.", kind="held", limits={"max_cost_usd": Decimal("0.5")})
        assert (task.waiting_for, task.limits.max_cost_usd) == ("approval", "0.50")
        [approval] = lead.approvals()
        lead.approve(approval.id)
        assert app.wait(task.id).output == "It is red."
        assert (app.files(task.id), app.download(task.id, "notes/a b.txt")) == (["notes/a b.txt"], b"red")
        assert b"+red" in app.patch(task.id)
        assert app.spend().total.cost_usd == app.task(task.id).cost_usd == "0.0004"
        assert [event.seq for event in app.stream(task.id, after=10**6)] == []
        for odd in ("..", "", "a/b?c"):
            with pytest.raises(BrokerError) as refusal:
                app.task(odd)
            assert refusal.value.status == 404


async def test_a_submission_whose_reply_is_lost_runs_once(broker):
    class LosesFirstReply(httpx2.AsyncHTTPTransport):
        has_lost = False

        async def handle_async_request(self, request):
            reply = await super().handle_async_request(request)
            if self.has_lost:
                return reply
            self.has_lost = True
            await reply.aclose()
            raise httpx2.ReadError("lost")

    async with AsyncClient(broker.url, broker.key("app"), transport=LosesFirstReply()) as client:
        asking = await client.run(TaskRequest(input="Ask me."))
        assert [task.id async for task in client.tasks()] == [asking.id]
        await client.tell(asking.id, "blue")
        assert [event async for event in client.stream(asking.id)][-1].data["output"] == "Painted blue."
        assert Client(broker.url, broker.key("app")).task(asking.id).status == "succeeded"


def test_a_stream_gives_each_event_once_across_a_crash(open_broker, release):
    broker, seen = open_broker(own_process=True), []
    with Client(broker.url, broker.key("app")) as client:
        task = client.submit("Hang.")
        for event in client.stream(task.id):
            seen.append(event.seq)
            if event.type == "model.requested" and not release.is_set():
                broker.kill()
                release.set()
                threading.Thread(target=broker.start).start()
    [done] = items(broker.client("app"), "/v1/tasks")
    assert (done["status"], seen) == ("succeeded", [event["seq"] for event in events_of(broker, done)])


def test_an_address_where_nothing_listens_is_not_waited_for():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(Unreachable, match="BROKER_URL"):
            Client(f"http://127.0.0.1:{unused.getsockname()[1]}", "key", patience_s=3600).submit("x")


@pytest.mark.parametrize("url", ["localhost:8080", "http://127.0.0.1:80a", "http://127.0.0.1:80800", "http://"])
def test_a_mistyped_address_is_named(url):
    with pytest.raises(SetupError, match="not a broker's address"):
        Client(url, "key")


def test_a_rate_limit_delays_the_reading_of_a_task_but_refuses_a_new_one(open_broker, monkeypatch):
    moments = [clock.now_ms()]
    monkeypatch.setattr(clock, "now_ms", lambda: moments[-1])

    async def pause(_, seconds):
        moments.append(moments[-1] + int(seconds * 1000))

    monkeypatch.setattr("broker.client.blocking._NeverSuspending._pause", pause)
    broker = open_broker(rate_limits={"slow": {"for": "*", "requests_per_minute": 2}})
    with Client(broker.url, broker.key("app")) as app:
        task = app.run("Write it.")
        for _ in range(2):
            assert [*app.stream(task.id)][-1].type == "task.ended"
        assert (app.task(task.id).status, app.download(task.id, "notes/a b.txt")) == ("succeeded", b"red")
        with pytest.raises(BrokerError, match="requests per minute"):
            app.submit("More.")
    assert len(moments) == 4


def test_a_download_goes_through_a_link_or_a_pipe_and_leaves_it_in_place(broker, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to("real")
    with Client(broker.url, broker.key("app")) as app, open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        task = app.run("Write it.")
        for target in pipe, link:
            app.save(f"/v1/tasks/{task.id}/files/notes/a b.txt", target)
        assert (reader.read(), (tmp_path / "real").read_text(), pipe.is_fifo()) == (b"red", "red", True)
