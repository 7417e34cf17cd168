"""Builds the Dockerfile on stand-ins for its two base images, so that no image registry is needed."""

import shutil
import ssl

from broker_adapters.cli.packages import agents_folder
from tests.support import ROOT
from tests.support.podman import IMAGE, podman

BROKER = "localhost/broker"
AGENTS = "claude-code codex gemini-cli opencode pi"
# pip and npm trust what this machine trusts, which matters behind a proxy.
PYTHON = f"""
FROM {IMAGE}
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv python-is-python3
COPY trusted.pem /etc/trusted.pem
ENV PIP_CERT=/etc/trusted.pem NODE_EXTRA_CA_CERTS=/etc/trusted.pem
"""
NODE = f"""
FROM {IMAGE}
COPY . /usr/local
"""


def build(folder):
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "trusted.pem")
    options = ["build", "--network=host", "--pull-never", "--format=docker"]
    for name, text, context in (("python", PYTHON, folder), ("node", NODE, agents_folder() / "node-22")):
        (folder / name).write_text(text)
        podman(*options, f"--tag=localhost/{name}", f"--file={folder / name}", context)
    arguments = ["PYTHON_IMAGE=localhost/python", "NODE_IMAGE=localhost/node", f"AGENTS={AGENTS}"]
    podman(*options, "--layers=false", f"--tag={BROKER}:test", *(f"--build-arg={each}" for each in arguments), ROOT)
