"""Large bodies on every API: an archive never comes into memory whole, and nothing large stays there during a wait."""

import base64
import gc
import hashlib
import io
import json
import os
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.api import uploads
from broker.journal import archives
from broker.testing import says
from broker.util.jsontext import encode
from tests.support import events_of, eventually, items

SIZE = 3 * 2**20
HEADERS = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def a2a(method, task, **message):
    return rpc(method, message={"messageId": "m", **message}, metadata={"broker": task})


APIS = {
    "rest": ("/v1/tasks?wait=60", lambda task: {"input": "Go."} | task),
    "responses": ("/openai/v1/responses", lambda task: {"input": "Go.", "broker": task}),
    "chat": (
        "/openai/v1/chat/completions",
        lambda task: {"messages": [{"role": "user", "content": "Go."}], "broker": task},
    ),
    "mcp": ("/mcp", lambda task: rpc("tools/call", name="run_task", arguments={"input": "Go."} | task)),
    "a2a": ("/a2a", lambda task: a2a("SendMessage", task, role="ROLE_USER", parts=[{"text": "Go."}])),
    "a2a 0.3": ("/a2a", lambda task: a2a("message/send", task, role="user", parts=[{"kind": "text", "text": "Go."}])),
}


def post(broker, api, body, **headers):
    headers |= HEADERS | ({"A2A-Version": "1.0"} if api == "a2a" else {})
    return broker.client("app").post(APIS[api][0], content=body, headers=headers)


def zipped():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("data.bin", os.urandom(SIZE))
    return packed.getvalue()


@pytest.mark.parametrize("api", APIS)
def test_an_archive_arrives_whole_without_being_parsed_whole(broker, api, monkeypatch):
    sizes, parse, archive = [], uploads.parse_object, zipped()
    monkeypatch.setattr(uploads, "parse_object", lambda text: sizes.append(len(text)) or parse(text))
    body = encode(APIS[api][1]({"workspace": {"archive": base64.b64encode(archive).decode()}}))
    assert post(broker, api, body).is_success
    [task] = items(broker.client("app"), "/v1/tasks")
    assert (
        task["status"] == "succeeded" and broker.client("app").get(f"/v1/tasks/{task['id']}/archive").content == archive
    )
    assert sizes and max(sizes) < 1000


@pytest.mark.parametrize("api", APIS)
def test_a_large_body_is_let_go_while_its_call_waits(start, provider, api):
    broker = start(executors={"loop": {"adapter": "loop", "model": "fast", "max_running": 1}})
    release, text = threading.Event(), "x" * SIZE
    provider.script = [says("ok", wait_for=release)]
    body = encode(APIS[api][1]({"files": {"a.txt": text}}))

    def kept_bytes():
        gc.collect()
        return sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.size >= SIZE)

    with ThreadPoolExecutor(2) as senders:
        try:
            # It takes the only slot, so that the large one's own run holds nothing.
            senders.submit(post, broker, api, encode(APIS[api][1]({})).replace(b'"m"', b'"first"'))
            eventually(lambda: provider.served)
            tracemalloc.start()
            waiting = senders.submit(post, broker, api, body)
            eventually(lambda: len(items(broker.client("app"), "/v1/tasks")) == 2)
            eventually(lambda: kept_bytes() == 0, timeout_s=10)
            assert not waiting.done()
        finally:
            tracemalloc.stop()
            release.set()
    newest = items(broker.client("app"), "/v1/tasks")[0]
    assert events_of(broker, newest, "task.submitted")[0]["data"]["files"] == {"a.txt": text}


@pytest.mark.parametrize("encoder", [base64.b64encode, lambda text: base64.urlsafe_b64encode(text).rstrip(b"=")])
def test_a_large_raw_part_arrives_whole(broker, encoder):
    text = "é?>~" * (SIZE // 4) + "!"
    part = {"raw": encoder(text.encode()).decode(), "filename": "a.txt"}
    post(broker, "a2a", encode(a2a("SendMessage", {}, role="ROLE_USER", parts=[{"text": "Go."}, part])))
    [task] = items(broker.client("app"), "/v1/tasks")
    assert broker.client("app").get(f"/v1/tasks/{task['id']}/files/a.txt").content == text.encode()


def test_a_repeat_with_a_large_archive_is_the_same_task_and_another_archive_is_refused(broker):
    first, other = (
        encode({"input": "Go.", "workspace": {"archive": base64.b64encode(zipped()).decode()}}) for _ in "12"
    )
    replies = [post(broker, "rest", body, **{"Idempotency-Key": "k"}).json() for body in (first, first, other)]
    assert replies[0]["id"] == replies[1]["id"] and replies[2]["code"] == "idempotency_key_reused"


LONG = base64.b64encode(bytes(range(256)) * 4000).decode()


@pytest.mark.parametrize("shift", range(7))
@pytest.mark.parametrize(
    ("body", "respell", "stays_on_disk"),
    [
        ({"workspace": {"archive": LONG}}, {}, True),
        ({"workspace": {"archive": LONG}}, {"/": "\\/", "+": "\\u002B", "A": "\\u0041"}, True),
        ({"workspace": {"archive": "\r\n".join(LONG)}}, {": ": " :\n  "}, True),
        ({"labels": {"archive": "yes"}, "input": '"archive": "', "workspace": {"archive": LONG}}, {}, True),
        ({"input": "x" * (archives.PART_CHARS - 36), "workspace": {"archive": LONG}}, {}, True),
        ({"files": {"archive": LONG}}, {}, False),
        ({"files": {"archive": LONG}, "workspace": {"archive": LONG[::-1]}}, {}, False),
        ({"workspace": {"archive": LONG + '"' + LONG}}, {}, False),
    ],
)
def test_a_body_reads_the_same_however_it_is_spelled(body, respell, stays_on_disk, shift):
    text = " " * shift + json.dumps(body).replace(LONG, LONG[shift:])
    for old, new in respell.items():
        text = text.replace(old, new)
    parsed, upload = uploads.parse(io.BytesIO(text.encode()), lambda body: uploads.at(body, "workspace", "archive"))
    assert bool(upload) == stays_on_disk
    assert archives.digest(encode(parsed), upload) == hashlib.sha256(encode(json.loads(text))).hexdigest()
