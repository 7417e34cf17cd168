import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.config import watch
from broker.config.load import load_config
from broker.policy.load import parse_policy
from broker.testing import fails, says
from tests.support import OPEN_POLICY, PRICE, ended, eventually, items, submit

CLOSED_POLICY = OPEN_POLICY + "g, app, role:barred\np, role:barred, submit, kind/*, deny\n"


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("broker.ops.reload.POLL_S", 0.02)


def in_force(broker):
    return broker.client("admin").get("/v1/policy").json()


def save(path, text):
    path.with_name(".saving").write_text(text)
    path.with_name(".saving").replace(path)


def test_a_broken_edit_keeps_the_last_good_version_and_is_loud(broker, caplog):
    before = in_force(broker)["version"]
    save(broker.policy_path, CLOSED_POLICY + "p, *, cal, *, deny\n")
    assert "policy.csv:15" in eventually(lambda: in_force(broker)["reload_error"])
    assert in_force(broker)["version"] == before
    assert submit(broker)["status"] == "succeeded"
    assert "broker_reload_failing 1.0" in broker.client("admin").get("/metrics").text
    assert "an edit was refused" in caplog.text

    save(broker.policy_path, CLOSED_POLICY)
    eventually(lambda: in_force(broker)["reload_error"] is None)
    assert broker.client("app").post("/v1/tasks", json={"input": "x"}).status_code == 403
    assert "broker_reload_failing 0.0" in broker.client("admin").get("/metrics").text


def test_models_and_executors_reload_together_but_the_data_folder_does_not(broker, provider):
    config = json.loads(broker.config_path.read_text())
    config["models"]["new"] = config["models"]["fast"] | {"name": "scripted-2"}
    config["executors"]["second"] = {"adapter": "loop", "model": "new"}
    save(broker.config_path, json.dumps(config))
    eventually(lambda: "second" in broker.services.runtime.config.executors)
    assert submit(broker, executor="second")["status"] == "succeeded"
    assert provider.asked[-1].model == "scripted-2"

    broker.key("admin")
    save(broker.config_path, json.dumps(config | {"data_dir": "../elsewhere"}))
    assert "restart" in eventually(lambda: in_force(broker)["reload_error"])


def test_each_decision_during_reloads_matches_one_whole_version_and_records_which(broker):
    versions = {parse_policy({"policy.csv": text}).version: text for text in (CLOSED_POLICY, OPEN_POLICY)}
    app, done = broker.client("app"), []

    def keep_submitting():
        while not done:
            assert app.post("/v1/tasks", json={"input": "x"}).status_code in (201, 403)

    def last_version():
        return [e["policy"] for e in broker.client("admin").get("/v1/audit?action=submit&limit=1").json()["items"]]

    with ThreadPoolExecutor() as threads:
        submitting = threads.submit(keep_submitting)
        try:
            for version in [*versions] * 3:
                save(broker.policy_path, versions[version])
                eventually(lambda version=version: last_version() == [version])
        finally:
            done.append(True)
        submitting.result()
    recorded = {
        (versions[e["policy"]], e["effect"]) for e in items(broker.client("admin"), "/v1/audit", action="submit")
    }
    assert recorded == {(OPEN_POLICY, "allow"), (CLOSED_POLICY, "deny")}


@pytest.mark.parametrize("data_dir", [".", "data"])
def test_the_brokers_own_writes_are_not_edits(tmp_path, data_dir):
    path = tmp_path / "broker.yaml"
    path.write_text(f"data_dir: {data_dir}\npolicies: .")
    written = [f"{data_dir}/broker.db-wal", f"{data_dir}/workspaces/t/a.csv", "broker.log", "playbooks/a.md", "p.csv"]
    for name in written:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert set(watch.snapshot(path, load_config(path))) == {str(tmp_path / name) for name in [*written[3:], path]}


def test_a_call_ends_on_the_config_that_it_began_with(start, provider):
    release = threading.Event()
    provider.script = lambda asked: says("ok") if asked.model == "spare" else fails(503, wait_for=release)
    fast, spare = ({"provider": "scripted", "price": PRICE} for _ in range(2))
    providers = {"scripted": provider.config("openai-chat") | {"retries": 0}}
    broker = start(providers=providers, models={"fast": fast | {"fallbacks": ["spare"]}, "spare": spare})
    task = submit(broker, wait=0)
    eventually(lambda: provider.asked)
    save(broker.config_path, json.dumps(json.loads(broker.config_path.read_text()) | {"models": {"fast": fast}}))
    eventually(lambda: "spare" not in broker.services.runtime.models)
    release.set()
    assert ended(broker, task)["output"] == "ok"
