"""The broker calls nothing that a Mac lacks. No Mac runs these tests, so they read the source."""

import ast
import os
import re
import subprocess
import sys

import pytest

from broker.workspaces.tree import PathError, Tree
from broker_adapters.cli import node
from broker_adapters.cli.packages import Package
from tests.support import ROOT

# The bubblewrap back end, and what runs inside a container.
ON_LINUX = (
    *("broker/sandbox/bubblewrap/", "broker/sandbox/linux.py"),
    *("broker/sandbox/container/supervisor.py", "broker/screen/desktop.py"),
)
# These name paths in a sandbox, or read /proc only where `SEES_PROCESSES` says that there is one.
MAY_NAME_PATHS = ("broker/sandbox/container/arguments.py", "broker/testing/conformance/")
SYSTEM_MODULES = {"errno", "fcntl", "mmap", "os", "resource", "select", "selectors", "signal", "socket", "stat", "time"}
LINUX_PATH = re.compile(r"/proc\b|/sys/|/dev/shm")
# The programs that the broker may start by name. A Mac has each, or the docs ask for it, and takes these options.
PROGRAMS = {"chmod": {"-R", "u+rwX"}, "cp": {"-a", "--"}, "du": {"-sck"}, "rm": {"-rf"}, "sync": set(), "tar": set()}
SAME_EVERYWHERE = {"git", "npm"}


def sources():
    for path in sorted([*ROOT.glob("broker/**/*.py"), *ROOT.glob("adapters/broker_adapters/**/*.py")]):
        if not (name := str(path.relative_to(ROOT))).startswith(ON_LINUX):
            yield from ((name, each) for each in ast.walk(ast.parse(path.read_text())))


def test_every_system_call_is_one_that_python_has_on_a_mac(tmp_path):
    used = {("os", "O_PATH"): "the control"}
    for name, each in sources():
        match each:
            case ast.Attribute(value=ast.Name(id=module), attr=attribute) if module in SYSTEM_MODULES:
                # A variable may have a module's name.
                if hasattr(__import__(module), attribute):
                    used[module, attribute] = name
            case ast.ImportFrom(module=module, names=aliases) if module in SYSTEM_MODULES:
                used |= {(module, alias.name): name for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases):
                imported = [f"{module}.{alias.name}".replace(".", "/") + ".py" for alias in aliases]
                assert not any(
                    path.startswith(("broker/sandbox/bubblewrap", "broker/sandbox/linux")) for path in imported
                ), name
            case ast.Import(names=aliases):
                assert "ctypes" not in [alias.name for alias in aliases], name
    lines = [f"import {', '.join(SYSTEM_MODULES)}", *(".".join(pair) for pair in used)]
    (tmp_path / "used.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--platform", "darwin", "used.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lacking = [list(used.items())[int(line) - 2] for line in re.findall(r"used.py:(\d+): error", printed)]
    assert len(used) > 30 and lacking == [(("os", "O_PATH"), "the control")]


def test_no_linux_path_is_read_and_no_gnu_program_or_option_is_run():
    seen = set()
    for name, each in sources():
        match each:
            case ast.Constant(value=str(text)) if not name.startswith(MAY_NAME_PATHS):
                assert not LINUX_PATH.match(text), name
            case ast.Call(func=ast.Attribute(attr="run" | "Popen" | "create_subprocess_exec"), args=[first, *rest]):
                words = first.elts if isinstance(first, ast.List) else [first, *rest]
                if "subprocess" in ast.unparse(each.func) and isinstance(words[0], ast.Constant):
                    program, *options = (word.value for word in words if isinstance(word, ast.Constant))
                    seen.add(program)
                    assert program in SAME_EVERYWHERE or {*options} <= PROGRAMS[program], name
            # Copies are run through a function that knows a full disk.
            case ast.List(elts=[ast.Constant(value="cp" as program), *words]):
                seen.add(program)
                options = {word.value for word in words if isinstance(word, ast.Constant)}
                assert options <= PROGRAMS[program], name
    assert seen >= {*PROGRAMS}


def test_a_mac_installs_and_uses_the_builds_for_linux(tmp_path, monkeypatch):
    for program in ("npm", "micromamba", "node"):
        (tmp_path / program).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/{program}.log; echo v24.0.0\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("BROKER_AGENTS_DIR", str(tmp_path / "agents"))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with pytest.raises(Exception, match=r"Node\.js for Linux"):
        node.ensure(tmp_path / "agents", (22, 0))
    with pytest.raises(FileNotFoundError):
        Package("agent", "agent", "1", "agent/bin").install()
    assert "--platform linux-aarch64" in (tmp_path / "micromamba.log").read_text()
    assert "--os=linux --libc=glibc --cpu=arm64" in (tmp_path / "npm.log").read_text()
    assert not (tmp_path / "node.log").exists()


def test_on_a_disk_that_ignores_case_a_file_has_only_its_own_name(tmp_path, monkeypatch):
    Tree(tmp_path).fill({"tests/a": ""})
    exists = os.path.lexists
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(os.path, "lexists", lambda path: exists(path.replace("Tests", "tests")))
    assert [Tree(tmp_path).resolve(path) for path in ("tests/a", "tests/New", ".")] == ["tests/a", "tests/New", "."]
    with pytest.raises(PathError, match="spelled differently"):
        Tree(tmp_path).resolve("Tests/a")
