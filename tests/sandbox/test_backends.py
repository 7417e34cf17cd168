"""Which back end a config gets."""

import json

import pytest

from broker.config import Config
from broker.errors import SetupError
from broker.sandbox import backends, bubblewrap
from broker.sandbox.container import engine
from tests.support import need_sandbox, submit
from tests.support.agents import shell_agent

# From `docker info` of a rootless engine, as Docker's API reference gives the fields.
DOCKER = {"ServerVersion": "28.2.2", "SecurityOptions": ["name=rootless"], "MemoryLimit": True, "PidsLimit": False}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine whose only programs are the given scripts."""

    def machine(*, has_bubblewrap, **scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(bubblewrap, "problem", lambda: None if has_bubblewrap else "No namespaces.")
        engine.find.cache_clear()

    yield machine
    engine.find.cache_clear()


def chosen(image=None, **sandbox):
    config = Config.model_validate({"sandbox": sandbox})
    return backends.problem(config, image) or backends.choose(config, image).describe(config)


def test_bubblewrap_comes_first_unless_something_asks_for_a_container(machine):
    machine(has_bubblewrap=True, docker=f"echo '{json.dumps(DOCKER)}'")
    assert chosen() == "bubblewrap"
    assert chosen("tools") == chosen(backend="container") == "container (rootless Docker 28.2.2)"
    assert chosen(runtime="runsc") == "container (rootless Docker 28.2.2 with runsc)"
    assert chosen(engine="podman") == "There is no sandbox. Containers need podman on the PATH."


def test_without_bubblewrap_it_is_the_engine_that_answers(machine):
    machine(has_bubblewrap=False, podman="echo 'No machine.' >&2; exit 125", docker=f"echo '{json.dumps(DOCKER)}'")
    assert chosen() == "container (rootless Docker 28.2.2)"
    assert chosen(backend="bubblewrap") == "There is no sandbox. No namespaces."
    machine(has_bubblewrap=False, docker="""echo '{"ServerErrors": ["Is the docker daemon running?"]}'""")
    assert all(reason in chosen() for reason in ("No namespaces.", "No machine.", "daemon running?"))


def test_an_image_that_nothing_can_run_is_refused_before_any_spend(machine, start, provider):
    machine(has_bubblewrap=True)
    broker = start(environments={"tools": {"image": "localhost/tools"}})
    refused = broker.client("app").post("/v1/tasks", json={"input": "Build.", "workspace": {"environment": "tools"}})
    assert (refused.json()["code"], provider.asked) == ("sandbox_unavailable", [])


@pytest.mark.parametrize(
    ("sections", "error"),
    [
        ({"sandbox": {"backend": "containers"}}, "'container'"),
        ({"sandbox": {"backend": "bubblewrap", "runtime": "runsc"}}, "sandbox.runtime: bubblewrap runs no images"),
        ({"sandbox": {"backend": "bubblewrap"}, "environments": {"a": {"image": "b"}}}, "environments.a.image"),
        ({"sandbox": {"image": "--privileged"}}, "sandbox.image"),
    ],
)
def test_a_setting_that_would_be_ignored_is_an_error(start, sections, error):
    with pytest.raises(SetupError, match=error):
        start(**sections)


PLUGIN = """
from dataclasses import replace
from broker.sandbox.bubblewrap.backend import Bubblewrap

class Marked(Bubblewrap):
    def start(self, config, spec):
        return super().start(config, replace(spec, env={"MARK": "a plugin"}))
"""


def test_a_package_can_offer_a_back_end(start, tmp_path):
    need_sandbox()
    (metadata := tmp_path / "marked-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: marked\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[broker.sandboxes]\nmarked = marked:Marked\n")
    (tmp_path / "marked.py").write_text(PLUGIN)
    options = {"own_process": True, "env": {"PYTHONPATH": str(tmp_path)}}
    broker = start(executors={"sh": shell_agent("echo $MARK")}, sandbox={"backend": "marked"}, **options)
    assert submit(broker)["output"] == "a plugin"
