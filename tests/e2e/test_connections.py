"""What a node connects to, when that is guarded, wrongly configured or down."""

import json
import threading

import pytest

from broker.ops import doctor
from broker.testing import calls, says
from tests.support import agents, ended, events_of, eventually, file_of, submit
from tests.support.relay import Relay, mutual_tls
from tests.support.servers import free_ports


def findings(node, **cluster):
    config = json.loads(node.config_path.read_text())
    changed = node.config_path.parent.parent / "other" / "broker.yaml"
    changed.parent.mkdir(exist_ok=True)
    changed.write_text(json.dumps(config | {"cluster": config["cluster"] | cluster}))
    return {check: (status, detail) for check, status, detail in doctor.findings(changed)}


def test_temporal_is_reached_over_mutual_tls_and_the_doctor_names_what_is_wrong(start, backend, temporal, tmp_path):
    shared, (context, tls) = backend("cluster"), mutual_tls(tmp_path, "temporal.test")
    with Relay(temporal.port, context) as relay:
        node = start(**shared | {"cluster": shared["cluster"] | {"temporal": relay.address, "tls": tls}})
        assert submit(node)["status"] == "succeeded"
        node.stop()
        found = findings(node)
        assert found["temporal"][0] == found["bucket"][0] == "ok"

        storage = shared["cluster"]["storage"] | {"secret_access_key": "another-made-up-secret"}
        found = findings(node, namespace="nowhere", storage=storage)
        assert found["temporal"][0] == found["bucket"][0] == "failed"
        assert "nowhere is not found" in found["temporal"][1] and "403" in found["bucket"][1]


@pytest.mark.parametrize(("patience_s", "log"), [(60, "01|"), (0, "0|")])
def test_a_task_outlasts_an_outage_of_the_bucket(start, provider, backend, s3, monkeypatch, patience_s, log):
    monkeypatch.setattr("broker.workspaces.storage.BUCKET_TIMEOUT_S", patience_s)
    edits, cut = [{"path": "log", "old": "|", "new": f"{step}|"} for step in range(2)], threading.Event()
    provider.script = [calls("edit_file", edits[0]), calls("edit_file", edits[1], wait_for=cut), says("ok")]
    shared = backend("cluster")
    with Relay(s3.port) as relay:
        shared["cluster"]["storage"]["endpoint"] = f"http://{relay.address}"
        node = start(**shared)
        task = submit(node, wait=0, files={"log": "|"})
        eventually(lambda: len(provider.asked) == 2)
        relay.is_cut = True
        cut.set()
        # The client itself tries four times.
        eventually(lambda: relay.dropped > 4)
        relay.is_cut = False
        assert (ended(node, task)["status"], file_of(node, task, "log")) == ("succeeded", log)
    assert bool(events_of(node, task, "attempt.resumed")) == (not patience_s)


def test_a_remote_agent_brings_its_token_to_the_node_that_runs_its_task(start, backend):
    shared, [port] = backend("cluster"), free_ports(1)
    with agents.served("mcp_agent.py") as url:
        remote = {"adapter": "mcp", "url": f"{url}/mcp", "cost_usd": "0.05", "tool": "borrow", "share_token": True}
        options = {"executors": {"remote": remote}, **shared}
        front = start(own_process=True, command=("serve", "--no-work"), **options)
        worker = start(**options | {"cluster": shared["cluster"] | {"node_url": f"http://127.0.0.1:{port}"}})
        worker.stop()
        worker.port = port
        worker.start()
        task = submit(front, "shell")
        assert "no tool" in task["output"], task["error"]
