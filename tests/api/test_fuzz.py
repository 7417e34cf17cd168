"""Schemathesis sends the REST API what its own description allows, and what it does not."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import submit

EXAMPLES = os.getenv("BROKER_FUZZ_EXAMPLES", "10")
# Nothing may be fetched or sent for a made-up address.
RULES = "p, *, connect, *, deny\n"


def test_schemathesis_finds_no_server_error(open_broker, tmp_path):
    broker = open_broker(RULES, budgets={"all": {"for": "*", "limit_usd": 100}})
    task = submit(broker, "Write it.", by="admin")
    own_key = broker.client("admin").get("/v1/me").json()["key_id"]
    settings = f"""
        [[operations]]
        include-path-regex = "^/v1/tasks/"
        parameters = {{ "path.id" = "{task["id"]}" }}
        [[operations]]
        include-path-regex = "^/v1/budgets/"
        parameters = {{ "path.name" = "all" }}
        [[operations]]
        include-path-regex = "^/v1/keys/"
        parameters = {{ "path.id" = "{broker.client("admin").post("/v1/keys", json={"principal": "x"}).json()["id"]}" }}
    """
    (tmp_path / "schemathesis.toml").write_text(settings)
    command = [Path(sys.executable).parent / "schemathesis", "run", f"{broker.url}/openapi.json", "--no-color"]
    command += ["-H", f"Authorization: Bearer {broker.key('admin')}", "--checks", "not_a_server_error"]
    command += ["--phases", "fuzzing", "--max-examples", EXAMPLES, "--generation-deterministic", "--no-shrink"]
    done = subprocess.run([*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    assert broker.client("admin").get("/v1/me").json()["key_id"] == own_key
