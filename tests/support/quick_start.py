"""Runs the README's quick start as it is written, but on a port of its own."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT, eventually

[BLOCK] = [
    text for text in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S) if "broker init" in text
]


@contextmanager
def quick_start(folder, env, *, options="", edit=None):
    """Yields a way to run more commands, and what each of the README's printed. `edit` gets the new broker's folder."""
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(folder), **env}

    def run(command):
        done = subprocess.run(["bash", "-c", command], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout.strip()

    lines = [line.partition("  #")[0].strip() for line in BLOCK.splitlines()]
    _install, _export_key, init, make_key, doctor, serve, *uses = lines
    assert (init, serve) == ("broker init my-broker && cd my-broker", "broker serve & sleep 3")
    run(f"broker init my-broker {options}")
    folder /= "my-broker"
    if edit:
        edit(folder)
    env["BROKER_KEY"] = run(f"{make_key}; echo $BROKER_KEY")
    run(doctor)
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(["broker", "serve", "--port", "0"], cwd=folder, env=env, stderr=log)
    try:
        env["BROKER_URL"] = json.loads(eventually((folder / "log").read_text).splitlines()[0])["url"]
        yield run, [run(use.replace("http://127.0.0.1:8080", env["BROKER_URL"])) for use in uses]
    finally:
        server.terminate()
        server.wait()


def read_and_follow_up(run, *, stream):
    """Two tasks, each as its JSON."""

    def task(**request):
        return json.loads(run(f"broker api POST '/v1/tasks?wait=170' '{json.dumps(request | {'stream': stream})}'"))

    first = task(input="Read the file code.txt and tell me the code.", files={"code.txt": "The code is 7319."})
    return first, task(input="Read code.txt again and tell me the code.", follows=first["id"])
