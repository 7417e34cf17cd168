"""HTTP to a provider, in the shapes that servers and proxies give it."""

import asyncio
import socket
import ssl
import threading
from base64 import b64encode
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import aiohttp
import pytest
import uvloop

from broker.meter import connections
from broker.meter.connections import Connections, NotSent
from broker.providers.endpoints import HttpRequest
from broker.testing import says
from tests.support import submit
from tests.support.relay import server_tls

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@asynccontextmanager
async def server(answer, *, hangs_up=False, reads_body=True):
    """Yields a function that posts to it, and the heads of the requests on each connection."""
    heads, pool = [], Connections()

    async def serve(reader, writer):
        heads.append(own := [])
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while not (own and hangs_up):
                own.append(head := await reader.readuntil(b"\r\n\r\n"))
                if reads_body:
                    await reader.readexactly(int(head.split()[-1]))
                writer.write(answer)
                await writer.drain()
                if not reads_body:
                    await asyncio.Event().wait()

    async def post(body=b"{}", headers=None, timeout_s=30, user=""):
        url = f"http://{user}127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1/a%3Ab?alt=sse"
        with closing(await pool.post(HttpRequest(url, headers or {}, [body]), timeout_s)) as reply:
            await reply.begun()
            return reply.status, await reply.read_all()

    listener = await asyncio.start_server(serve, "127.0.0.1", 0)
    try:
        yield post, heads
    finally:
        listener.close()
        await pool.close()


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def exchange(request):
    """Posts twice, and returns both results and the heads."""

    async def twice(answer, serving, posting):
        async with server(answer, **serving) as (post, heads):
            return [await post(**posting), await post(**posting)], heads

    return lambda answer, serving=None, **posting: request.param(twice(answer, serving or {}, posting))


@pytest.mark.parametrize(
    ("answer", "hangs_up", "connections_made"),
    [
        (OK, False, 1),
        (CHUNKED + b"1;x=y\r\n{\r\n1\r\n}\r\n0\r\nServer-Timing: a\r\n\r\n", False, 1),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK, False, 1),
        (b"HTTP/1.0 200 OK\r\n\r\n{}", True, 2),
        (OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n"), False, 2),
        (OK + b"HTTP/1.1 500 Stray\r\nContent-Length: 1\r\n\r\nx", False, 2),
    ],
)
def test_a_reply_is_read_whole_and_only_a_clean_connection_is_used_again(exchange, answer, hangs_up, connections_made):
    results, heads = exchange(answer, {"hangs_up": hangs_up})
    assert (results, len(heads)) == ([(200, b"{}")] * 2, connections_made)


def test_large_bodies_go_both_ways(exchange, caplog):
    body = bytes(range(256)) * 80_000
    results, heads = exchange(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body), body=body)
    assert (results, len(heads)) == ([(200, body)] * 2, 1)
    assert not caplog.records


def test_a_refusal_that_comes_before_the_body_is_read_ends_its_connection(exchange):
    results, heads = exchange(OK.replace(b"200 OK", b"413 Too Large"), {"reads_body": False}, body=b" " * 2**25)
    assert (results, len(heads)) == ([(413, b"{}")] * 2, 2)


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 200 OK\r\nServer", OK[:-1], CHUNKED + b"2\r\n{}\r\n"])
def test_a_reply_that_is_cut_off_is_an_error(exchange, answer):
    with pytest.raises(ConnectionError):
        exchange(answer, {"hangs_up": True})


def test_a_reply_that_is_not_http_or_too_long_or_too_slow_is_an_error(exchange, monkeypatch):
    with pytest.raises(ValueError, match="not valid HTTP"):
        exchange(b"SSH-2.0-OpenSSH\r\n")
    with pytest.raises(TimeoutError):
        exchange(OK[:-1], timeout_s=0.05)
    monkeypatch.setattr(connections, "MAX_REPLY_BYTES", 2**20)
    with pytest.raises(ValueError, match="over 1 MB"):
        exchange(b"HTTP/1.1 200 OK\r\nLong: " + b"x" * 2**21)


async def test_the_pool_closes_while_a_call_is_under_way():
    pool, listener = Connections(), await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    with closing(listener), closing(await pool.post(HttpRequest(url, {}, [b"{}"]), 600)) as reply:
        await asyncio.wait_for(pool.close(), 5)
        with pytest.raises(ConnectionError):
            await reply.begun()


def test_each_header_goes_once_and_none_can_start_another(exchange):
    _, [[head, _]] = exchange(OK, headers={"User-Agent": "ours", "Content-Length": "9"}, user="a:b%40c@")
    lines = head.decode().splitlines()
    assert lines[0] == "POST /v1/a%3Ab?alt=sse HTTP/1.1"
    assert [line for line in lines if line.startswith(("auth", "user", "content"))] == [
        "user-agent: ours",
        f"authorization: Basic {b64encode(b'a:b@c').decode()}",
        "content-length: 2",
    ]
    with pytest.raises(NotSent, match="control character") as refused:
        exchange(OK, headers={"x-api-key": "made-up\r\nx-other: 1"})
    assert "made-up" not in str(refused.value)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("size", [2, 100_000])
def test_a_tls_stream_that_ends_and_hangs_up_while_it_gathers_is_read_whole(run, size, tmp_path, monkeypatch):
    (tls, certificate), is_gathering = server_tls(tmp_path, "models.test"), threading.Event()
    trusting = ssl.create_default_context(cafile=certificate)
    monkeypatch.setattr(aiohttp, "TCPConnector", partial(aiohttp.TCPConnector, ssl=trusting))

    def serve(listener):
        with tls.wrap_socket(listener.accept()[0], server_side=True) as connection:
            while not connection.recv().endswith(b"{}"):
                pass
            connection.sendall(CHUNKED)
            is_gathering.wait(30)
            connection.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (size, b"x" * size))

    async def post(listener):
        pool, serving = Connections(), asyncio.create_task(asyncio.to_thread(serve, listener))
        request = HttpRequest(f"https://127.0.0.1:{listener.getsockname()[1]}/", {}, [b"{}"])
        with closing(await pool.post(request, 30)) as reply:
            await reply.begun()
            reply.let_gather(0.1)
            is_gathering.set()
            body = await reply.read_all()
        await asyncio.gather(serving, pool.close())
        return body

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run(post(listener)) == b"x" * size


async def test_tls_goes_through_a_proxy_and_its_certificate_is_checked(start, provider, tmp_path):
    (tls, certificate), tunnels = server_tls(tmp_path, "models.test"), []

    async def copy(reader, writer):
        with closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def tunnel(reader, writer):
        tunnels.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(OSError):
            await writer.start_tls(tls)
            from_provider, to_provider = await asyncio.open_connection(*provider.url[7:].split(":"))
            await asyncio.gather(copy(reader, to_provider), copy(from_provider, writer))

    def run_tasks(host, port):
        behind = {"api": "openai-chat", "base_url": f"https://{host}/v1", "retries": 0}
        env = {"https_proxy": f"http://dev:p%40ss@127.0.0.1:{port}", "no_proxy": "", "SSL_CERT_FILE": certificate}
        broker = start(own_process=True, env=env, providers={"scripted": behind})
        return [submit(broker, stream=stream) for stream in (False, True, False)]

    listener = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    port = listener.sockets[0].getsockname()[1]
    assert [task["output"] for task in await asyncio.to_thread(run_tasks, "models.test", port)] == ["Done."] * 3
    [asked] = tunnels
    assert asked.startswith(b"CONNECT models.test:443") and b64encode(b"dev:p@ss") in asked
    assert not any("proxy-authorization" in call.headers for call in provider.asked)
    refused, *_ = await asyncio.to_thread(run_tasks, "other.test", port)
    assert "certificate" in refused["error"] and float(refused["cost_usd"]) == 0
    listener.close()


def test_a_reply_that_is_compressed_unasked_is_named(broker, provider):
    provider.script = lambda asked: says("Done.", headers={"Content-Encoding": "br"})
    assert "it is in br, though the request said Accept-Encoding: identity" in submit(broker)["error"]
