"""Builds the image, and runs the quick start and the chart's pods in it. Run it with `make test-image`, as root."""

import json
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import pytest
from ruamel.yaml import YAML

from broker.testing import calls, says
from broker_adapters.cli.pi import Pi
from tests.deploy import bases, kubernetes
from tests.deploy.bases import BROKER
from tests.support import OPEN_POLICY, PRICE, ROOT, eventually, need, podman
from tests.support.servers import free_ports

pytestmark = pytest.mark.timeout(1200)
run = podman.podman

LOCKED_DOWN = ["--rm", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
OWN_USERS = ["--uidmap=0:200000:65536", "--gidmap=0:200000:65536"]
FOR_BUBBLEWRAP = [f"--security-opt=seccomp={ROOT}/deploy/seccomp.json", "--security-opt=unmask=ALL"]
# The README's, with a scripted model in place of OpenAI.
QUICK_START = """
set -e
cd /tmp
python -c '
import time
from broker.testing import ScriptedProvider, says
with ScriptedProvider() as provider:
    provider.script = lambda asked: says("Hello there.")
    print(provider.url, provider.config("openai-chat")["api_key"], file=open("provider", "w"), flush=True)
    time.sleep(600)' &
until [ -s provider ]; do sleep 0.1; done
read url OPENAI_API_KEY < provider
export OPENAI_API_KEY
broker init my-broker && cd my-broker
sed -i "s#https://api.openai.com#$url#" config/broker.yaml
export BROKER_KEY=$(broker keys create app)
broker doctor
broker serve &
until (: </dev/tcp/127.0.0.1/8080) 2>/dev/null; do sleep 0.2; done
broker run "Say hello"
broker spend
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    need(podman.problem() or kubernetes.problem())
    with podman.own_store():
        bases.build(tmp_path_factory.mktemp("bases"))
        yield f"{BROKER}:test"


def rendered(folder, **values):
    values |= {"image": {"repository": BROKER, "tag": "test", "pullPolicy": "Never"}}
    values |= {"policies": {"policy.csv": OPEN_POLICY}, "config": json.dumps(values["config"])}
    made = kubernetes.helm(folder, "template", "broker", values=values)
    assert made.returncode == 0, made.stderr
    return [each for each in YAML(typ="safe").load_all(made.stdout) if each]


@contextmanager
def playing(folder, objects):
    """The pods share this machine's network, where the test's own servers are."""
    for deployment in (each for each in objects if each["kind"] == "Deployment"):
        # Podman would try to publish them.
        del deployment["spec"]["template"]["spec"]["containers"][0]["ports"]
    # Podman 4 takes variables only from a secret that holds a Secret's data as JSON.
    [secret] = (each for each in objects if each["kind"] == "Secret")
    run("secret", "create", secret["metadata"]["name"], "-", input=json.dumps(secret["data"]))
    objects.remove(secret)
    (manifest := folder / "manifest.yaml").write_text("\n---\n".join(map(json.dumps, objects)))
    try:
        run("kube", "play", "--network=host", manifest)
        yield
    finally:
        run("pod", "rm", "--all", "--force", "--time=0")
        run("rm", "--all", "--force", "--time=0")
        run("secret", "rm", "--all")
        run("volume", "rm", "--all")


def start_worker(deployment, variables):
    """Podman 4's `kube play` ignores `procMount` and `seccompProfile`, so these become the options that they mean."""
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    options = [*LOCKED_DOWN, "--detach", "--network=host", "--no-healthcheck"]
    options += OWN_USERS if pod["hostUsers"] is False else []
    options += ["--security-opt=unmask=ALL"] if container["securityContext"]["procMount"] == "Unmasked" else []
    options += [f"--security-opt=seccomp={pod['securityContext']['seccompProfile']['type'].lower()}"]
    options += [f"--volume=broker-{name}:/srv/broker/{name}:ro" for name in ("config", "policies")]
    options += [f"--env={name}={value}" for name, value in variables.items()]
    run("run", *options, container["image"], *container["args"])


def container_of(component):
    [name] = [name for name in run("ps", "--all", "--format={{.Names}}").split() if f"-{component}-" in name]
    return name


def ready(port):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success


def client_of(port):
    eventually(lambda: ready(port))
    key = run("exec", container_of("server"), "broker", "keys", "create", "app")
    headers = {"Authorization": f"Bearer {key}"}
    return httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=130, trust_env=False)


def config_for(provider, **sections):
    scripted = provider.config("openai-chat")
    config = {
        "providers": {"scripted": scripted | {"api_key": "${MODEL_KEY}"}},
        "models": {"fast": {"provider": "scripted", "name": "scripted-1", "price": PRICE}},
        "executors": {"loop": {"adapter": "loop", "model": "fast"}, "pi": {"adapter": "pi", "model": "fast"}},
    }
    return {"config": config | sections, "secrets": {"MODEL_KEY": scripted["api_key"]}}


def test_the_quick_start_works_with_no_protection_lifted(image):
    printed = run("run", *LOCKED_DOWN, "--network=none", "--timeout=120", "--entrypoint=bash", image, "-c", QUICK_START)
    assert "Hello there." in printed


@pytest.mark.parametrize("lifted", [[], FOR_BUBBLEWRAP[:1], FOR_BUBBLEWRAP[1:], FOR_BUBBLEWRAP])
def test_bubblewrap_needs_both_of_the_workers_settings_and_no_capability(image, lifted):
    probe = "from broker.sandbox import bubblewrap; print(bubblewrap.problem())"
    printed = run("run", *LOCKED_DOWN, *OWN_USERS, *lifted, "--network=none", "--entrypoint=python", image, "-c", probe)
    assert (printed == "None") == (lifted == FOR_BUBBLEWRAP), printed


@pytest.mark.parametrize("agent", bases.AGENTS.split())
def test_each_agent_conforms_in_a_worker(image, agent):
    trial = "import sys; from broker.testing.conformance import assert_conforms as check; "
    trial += "print(check({'adapter': sys.argv[1], 'model': 'fast'}))"
    options = [*LOCKED_DOWN, *OWN_USERS, *FOR_BUBBLEWRAP, "--network=none", "--entrypoint=tini"]
    assert "leaks nothing" in run("run", *options, image, "--", "python", "-c", trial, agent)


def test_one_server_finishes_its_work_when_stopped_and_keeps_it_on_the_volume(image, provider, tmp_path):
    [port] = free_ports(1)
    objects = rendered(tmp_path, servers={"port": port}, **config_for(provider))
    provider.script = [says("Slowly done.", delay_s=3)]
    with playing(tmp_path, objects):
        client, server = client_of(port), container_of("server")
        assert run("exec", server, "id", "-u") == "10001"
        task = client.post("/v1/tasks", json={"input": "Go."}).json()
        eventually(lambda: provider.asked)
        run("stop", "--time=35", server)
        assert "draining" in subprocess.run(["podman", "logs", server], capture_output=True, text=True).stderr
        assert run("inspect", "--format={{.State.ExitCode}}", server) == "0"
        run("start", server)
        eventually(lambda: ready(port))
        assert client.get(f"/v1/tasks/{task['id']}").json()["output"] == "Slowly done."
        assert len(provider.asked) == 1


def test_a_cluster_runs_an_agent_on_a_sandbox_worker(image, provider, backend, tmp_path):
    port, worker_port = free_ports(2)
    pools = {"servers": {"port": port, "replicas": 1}}
    pools["sandboxWorkers"] = {"enabled": True, "port": worker_port, "replicas": 1}
    values = config_for(provider, **backend("cluster"))
    objects = rendered(tmp_path, **pools, **values)
    [worker] = (each for each in objects if each["metadata"]["name"] == "broker-worker")
    objects.remove(worker)
    provider.script = [calls(*Pi().rehearsal("shell", {"command": "hostname > where"}, [])), says("Done.")]
    with playing(tmp_path, objects):
        client = client_of(port)
        start_worker(worker, values["secrets"])
        eventually(lambda: ready(worker_port))
        task = client.post("/v1/tasks?wait=120", json={"input": "Go.", "executor": "pi"}).json()
        assert task.get("output") == "Done.", task
        assert client.get(f"/v1/tasks/{task['id']}/files/where").text == "sandbox\n"
