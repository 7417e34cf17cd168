"""Helm, and a real API server on etcd. There is no kubelet, so what it admits does not run."""

import json
import os
import ssl
import subprocess

import httpx2
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import ROOT
from tests.support.servers import PROGRAMS, Server

TOOLS = PROGRAMS.parents[1] / "kubernetes" / "bin"
CHART = ROOT / "deploy" / "helm"
TOKEN = "made-up-admin-token"


def problem():
    return None if (TOOLS / "helm").exists() else "Helm and Kubernetes are missing. Run `make kubernetes`."


def helm(folder, *arguments, values):
    """It knows of no cluster but the one whose `kubeconfig` is in the folder."""
    (folder / "values.json").write_text(json.dumps(values))
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    command = [TOOLS / "helm", *arguments, CHART, "--values", folder / "values.json"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


class Etcd(Server):
    program = str(TOOLS / "etcd")

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def arguments(self):
        peer = f"http://127.0.0.1:{self.other_ports[0]}"
        clients = [f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"]
        peers = [
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]
        return [*clients, *peers, "--unsafe-no-fsync"]

    def probe(self):
        httpx2.get(f"{self.url}/health", trust_env=False).raise_for_status()


class ApiServer(Server):
    program = str(TOOLS / "kube-apiserver")

    def __init__(self, etcd):
        self.etcd = etcd

    def prepare(self):
        forms = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (self.folder / "key").write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*forms))
        (self.folder / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
        self.url, self.certificate = f"https://127.0.0.1:{self.port}", str(self.folder / "apiserver.crt")
        kubeconfig = {
            "clusters": [{"name": "own", "cluster": {"server": self.url, "certificate-authority": self.certificate}}],
            "users": [{"name": "own", "user": {"token": TOKEN}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "current-context": "own",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def arguments(self):
        place = [f"--secure-port={self.port}", "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]
        keys = ["--service-account-key-file=key", "--service-account-signing-key-file=key", "--token-auth-file=tokens"]
        alone = ["--endpoint-reconciler-type=none", "--service-account-issuer=https://127.0.0.1", "--cert-dir=."]
        return [f"--etcd-servers={self.etcd.url}", *place, *keys, *alone]

    def request(self, method, path, **options):
        trusted, headers = ssl.create_default_context(cafile=self.certificate), {"Authorization": f"Bearer {TOKEN}"}
        return httpx2.request(method, self.url + path, headers=headers, verify=trusted, trust_env=False, **options)

    def probe(self):
        self.request("GET", "/readyz").raise_for_status()
