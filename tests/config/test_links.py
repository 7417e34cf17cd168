"""A config file that is a symbolic link."""

import json
import shutil

import pytest

from broker.config import watch
from broker.config.load import load_config
from broker.errors import SetupError
from broker.ops.reload import load_runtime
from tests.support import OPEN_POLICY, eventually, items, submit

PLAYBOOK = "---\ndescription: Greets.\n---\nSay hello."


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def project(folder, version, files):
    """Lays files out, and later updates them, as Kubernetes does for a ConfigMap."""
    earlier = (folder / "..data").resolve()
    write(folder / f"..{version}", files)
    (folder / "..data_tmp").symlink_to(f"..{version}")
    (folder / "..data_tmp").replace(folder / "..data")
    for top in {name.partition("/")[0] for name in files}:
        if not (folder / top).is_symlink():
            (folder / top).unlink(missing_ok=True)
            (folder / top).symlink_to(f"..data/{top}")
    if earlier.name != "..data":
        shutil.rmtree(earlier)


def test_a_broker_runs_from_config_maps_and_follows_their_updates(broker, monkeypatch):
    monkeypatch.setattr("broker.ops.reload.POLL_S", 0.02)
    earlier = submit(broker)
    broker.stop()
    config, folder = json.loads(broker.config_path.read_text()), broker.config_path.parent
    project(folder, 1, {"broker.yaml": json.dumps(config)})
    project(broker.policy_path.parent, 1, {"policy.csv": OPEN_POLICY})
    broker.start()
    assert [task["id"] for task in items(broker.client("app"), "/v1/tasks")] == [earlier["id"]]

    project(folder, 2, {"broker.yaml": json.dumps(config), "playbooks/greet.md": PLAYBOOK})
    eventually(lambda: [playbook["kind"] for playbook in items(broker.client("app"), "/v1/playbooks")] == ["greet"])
    project(broker.policy_path.parent, 2, {"policy.csv": OPEN_POLICY + "p, app, submit, *, deny\n"})
    eventually(lambda: broker.client("app").post("/v1/tasks", json={"input": "x"}).status_code == 403)
    assert broker.client("admin").get("/v1/policy").json()["reload_error"] is None


def test_paths_start_from_a_link_to_a_lone_file(tmp_path):
    write(tmp_path, {"store/x/broker.yaml": "console_banner: ${file:banner}", "etc/config/banner": "Hi"})
    write(tmp_path, {"etc/policies/policy.csv": OPEN_POLICY})
    (tmp_path / "etc/config/broker.yaml").symlink_to(tmp_path / "store/x/broker.yaml")
    config = load_config(tmp_path / "etc/config/broker.yaml")
    assert (config.data_dir, config.console_banner) == (tmp_path / "etc/data", "Hi")
    assert config.real_folder == tmp_path / "store/x"


def test_paths_start_from_the_target_of_a_link_to_a_whole_installation(tmp_path):
    files = {"config/broker.yaml": "console_banner: ${file:banner}", "config/banner": "Hi"}
    write(tmp_path / "srv", files | {"config/playbooks/greet.md": PLAYBOOK, "policies/policy.csv": OPEN_POLICY})
    (tmp_path / "shortcut.yaml").symlink_to(tmp_path / "srv/config/broker.yaml")
    setup = load_runtime(tmp_path / "shortcut.yaml")
    assert (setup.config.data_dir, list(setup.playbooks)) == (tmp_path / "srv/data", ["greet"])


@pytest.mark.parametrize("stored", ["broker.db", "workspaces/task_1/a.txt"])
def test_data_and_policies_that_are_beside_the_links_target_stay_in_use(tmp_path, stored):
    folder = tmp_path / "config"
    project(folder, 1, {"broker.yaml": "drain_s: 1", "policies/policy.csv": OPEN_POLICY})
    write(folder / "data", {stored: ""})
    (tmp_path / "data").mkdir()
    config = load_config(folder / "broker.yaml")
    assert (config.data_dir, config.policies) == (folder / "data", folder / "..1/policies")

    write(tmp_path / "data", {stored: ""})
    with pytest.raises(SetupError, match="both hold"):
        load_config(folder / "broker.yaml")


def test_a_change_behind_a_linked_folder_is_noticed(tmp_path):
    write(tmp_path, {"config/broker.yaml": "drain_s: 1", "one/policy.csv": "", "two/policy.csv": "", "books/a.md": ""})
    (tmp_path / "policies").symlink_to("one")
    (tmp_path / "config/playbooks").symlink_to("../books")
    path = tmp_path / "config/broker.yaml"
    config = load_config(path)
    first = watch.snapshot(path, config)
    (tmp_path / "books/a.md").write_text(PLAYBOOK)
    second = watch.snapshot(path, config)
    (tmp_path / "policies").unlink()
    (tmp_path / "policies").symlink_to("two")
    assert first != second != watch.snapshot(path, config)
