"""A real API server admits the chart, and Compose reads its files. `make test-image` runs the pods."""

import json
import subprocess
import tomllib

import pytest

from tests.deploy import kubernetes
from tests.deploy.kubernetes import CHART, TOOLS, helm
from tests.support import ROOT, STARTER, need

STARTER_CONFIG = (STARTER / "config" / "broker.yaml").read_text()
CLUSTER = STARTER_CONFIG + 'database: postgresql://broker@postgres/broker\ncluster: {temporal: "temporal:7233"%s}\n'
WITH_BUCKET = CLUSTER % ', storage: "s3://broker"' + "drain_s: 100\n"
VALUES = {
    "image": {"repository": "localhost/broker"},
    "config": STARTER_CONFIG,
    "configFiles": {"playbooks/fix-test.md": (STARTER / "config" / "playbooks" / "fix-test.md").read_text()},
    "policies": {"policy.csv": (STARTER / "policies" / "policy.csv").read_text()},
    "secrets": {"OPENAI_API_KEY": "made-up-key"},
}


@pytest.fixture(autouse=True, scope="module")
def tools():
    need(kubernetes.problem())


@pytest.fixture(scope="module")
def api():
    with kubernetes.Etcd() as etcd, kubernetes.ApiServer(etcd) as api:
        yield api


def make_namespace(api, name, profile):
    metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": profile}}
    api.request("POST", "/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()


def install(api, namespace, **values):
    make_namespace(api, namespace, "restricted")
    installed = helm(api.folder, "install", "--namespace", namespace, "broker", values=VALUES | values)
    assert installed.returncode == 0, installed.stderr


def listed(api, namespace, kind, group="api/v1"):
    items = api.request("GET", f"/{group}/namespaces/{namespace}/{kind}").json()["items"]
    return {item["metadata"]["name"]: item for item in items}


def make_pod(api, namespace, deployment):
    """As its controller would. Pod Security judges pods, and only warns of a Deployment."""
    pod = {"metadata": {"generateName": "pod-"}, "spec": deployment["spec"]["template"]["spec"]}
    return api.request("POST", f"/api/v1/namespaces/{namespace}/pods", json=pod)


def test_by_default_one_restricted_server_runs_on_a_volume(api):
    install(api, "single")
    [server] = listed(api, "single", "deployments", "apis/apps/v1").values()
    assert (server["spec"]["replicas"], server["spec"]["strategy"]["type"]) == (1, "Recreate")
    pod = make_pod(api, "single", server).raise_for_status().json()["spec"]
    assert [volume["name"] for volume in pod["volumes"]] == ["config", "policies", "data", "tmp"]
    assert list(listed(api, "single", "persistentvolumeclaims")) == ["broker"]
    files = listed(api, "single", "configmaps")["broker-config"]["data"]
    assert files["broker.yaml"] == STARTER_CONFIG and "made-up-key" not in json.dumps([files, pod])
    assert {item["key"] for item in pod["volumes"][0]["configMap"]["items"]} == set(files)


def test_a_clusters_servers_stay_restricted_and_its_workers_get_a_user_namespace(api):
    make_namespace(api, "pool", "privileged")
    install(api, "cluster", config=WITH_BUCKET, sandboxWorkers={"enabled": True, "namespace": "pool"})
    [server], [worker] = (listed(api, name, "deployments", "apis/apps/v1").values() for name in ("cluster", "pool"))
    pod = make_pod(api, "cluster", server).raise_for_status().json()["spec"]
    assert "--no-work" in pod["containers"][0]["args"] and pod["terminationGracePeriodSeconds"] == 115
    assert server["spec"]["replicas"] == 2 and not listed(api, "cluster", "persistentvolumeclaims")

    pod = make_pod(api, "pool", worker).raise_for_status().json()["spec"]
    context = pod["containers"][0]["securityContext"]
    assert (pod["hostUsers"], context["procMount"], context["capabilities"]) == (False, "Unmasked", {"drop": ["ALL"]})
    assert not context.get("privileged") and pod["securityContext"]["runAsNonRoot"]
    assert set(listed(api, "pool", "configmaps")) == {"broker-config", "broker-policies"}
    assert "violates PodSecurity" in make_pod(api, "cluster", worker).text


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"image": {}}, "Set image.repository"),
        ({"config": ""}, "--set-file config="),
        ({"config": "a: [b"}, "not valid YAML"),
        ({"config": "data_dir: /tmp/lost"}, "Take data_dir out"),
        ({"policies": {}}, "policies is empty"),
        ({"secrets": {"PIN": 12345678}}, "secrets.PIN must be a string"),
        ({"config": CLUSTER % ""}, "ReadWriteMany"),
        ({"sandboxWorkers": {"enabled": True}}, "sandboxWorkers need"),
        ({"config": 'cluster: {temporal: "temporal:7233", storage: "s3://broker"}'}, "Set `database`"),
        ({"config": "drain_s: ${DRAIN_S}"}, "Write it as a number"),
        ({"policies": {"policy": "p, *, *, *, allow"}}, "ends in .csv"),
        ({"policies": {"policy": {"csv": "p, *, *, *, allow"}}}, "policies/policy"),
        ({"sandboxWorker": {"enabled": True}}, "sandboxWorker"),
        ({"sandboxWorkers": {"enable": True}}, "enable"),
        ({"persistence": {"existingclaim": "ledger"}}, "existingclaim"),
        ({"image": {"repository": "localhost/broker", "tag": 1.10}}, "image/tag"),
    ],
)
def test_values_that_could_not_work_are_refused(tmp_path, values, error):
    assert error in helm(tmp_path, "template", values=VALUES | values).stderr


def test_the_chart_has_the_brokers_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()


def test_compose_lifts_protections_only_for_workers_and_only_when_asked(tmp_path):
    def lifted(*files):
        command = [TOOLS / "docker-compose", *(f"--file={file}" for file in files), "config", "--format=json"]
        env = {"HOME": str(tmp_path), "POSTGRES_PASSWORD": "made-up"}
        services = json.loads(subprocess.run(command, cwd=ROOT, env=env, capture_output=True).stdout)["services"]
        assert all(services[name]["cap_drop"] == ["ALL"] for name in ("api", "worker"))
        return [
            name for name, service in services.items() if {*service.get("security_opt", ())} - {"no-new-privileges"}
        ]

    assert (lifted("compose.yaml"), lifted("compose.yaml", "deploy/compose.sandbox.yaml")) == ([], ["worker"])
