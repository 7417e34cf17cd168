"""Each stated limit refuses, and the broker lives on, with its memory capped."""

import base64
import io
import resource
import zipfile

from tests.support import agents, need_sandbox, submit

MEMORY_CAP = 900 * 2**20
MEBIBYTE = 2**20


def zipped_zeros(megabytes):
    archive = io.BytesIO()
    with (
        zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped,
        zipped.open("big", "w") as file,
    ):
        for _ in range(megabytes):
            file.write(bytes(MEBIBYTE))
    return base64.b64encode(archive.getvalue()).decode()


def test_every_limit_refuses_under_a_memory_cap(start):
    need_sandbox()
    broker = start(
        own_process=True,
        executors={"loop": {"adapter": "loop", "model": "fast"}, "flood": agents.shell_agent("cat /dev/zero")},
        sandbox={"max_workspace_mb": 50},
        rate_limits={"slow": {"for": "other", "tasks_per_minute": 1}},
    )
    resource.prlimit(broker.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    client = broker.client("app")

    def code(path="/v1/tasks", **body):
        reply = client.post(path, **body).json()
        return reply.get("error", reply)["code"]

    assert code(content=(b" " * MEBIBYTE for _ in range(40))) == "body_too_large"
    for path in ("/v1/tasks", "/llm/v1/chat/completions"):
        assert code(path, content=b'{"input":' + b"[" * 100_000) == "invalid_json"
        assert code(path, content=b'{"input":[' + b"{}," * 10_000_000 + b"{}]}") == "too_many_values"
    deep = b'{"input": "x", "checks": [{"json_schema": ' + b'{"not":' * 500 + b"{}" + b"}" * 500 + b"}]}"
    assert client.post("/v1/tasks", content=deep).status_code == 422
    for field, many in (("files", 200_000), ("labels", 200_000), ("fields", 200_000)):
        assert code(json={"input": "x", field: dict.fromkeys(map(str, range(many)), "")}) == "invalid_request"
    assert code(json={"input": "x", "files": {"a/" * 100_000 + "b": ""}}) == "invalid_path"
    assert "max_workspace_mb" in submit(broker, workspace={"archive": zipped_zeros(200)}, executor="loop")["error"]
    assert "max_output_mb" in submit(broker, executor="flood")["error"]
    assert [broker.client("other").post("/v1/tasks", json={"input": "x"}).status_code for _ in range(2)] == [201, 429]
    assert submit(broker)["status"] == "succeeded"
