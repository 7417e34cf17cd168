"""What the gate adds to the model calls of an agent that the broker did not start, and what its hook takes."""

from collections.abc import Iterator
from functools import partial

from benchmarks import stage
from benchmarks.figures import Figure
from benchmarks.load import Target, cpu_ms_each, in_turns, median_ms
from benchmarks.suites.model_call import request

POLICY = """\
p, *, call, model/*, allow
p, role:developer, call, tool/shell, deny, args.command.contains('rm -rf')
p, role:developer, call, tool/shell, ask, args.command.startsWith('git push')
p, role:developer, call, tool/write_file, deny, args.path.startsWith('.github/')
p, role:developer, call, tool/read_file, deny, args.path.endsWith('.env')
p, tester, call, tool/shell, deny, args.command.matches('curl .*[|] *sh')
g, tester, developer
g, developer, role:developer
g, developer, team:support
g, app, team:support
"""
SESSION = {"User-Agent": "opencode/1", "X-Session-Id": "benchmark", "Broker-Repo": "git.example/shop"}
SCHEMA = {"type": "object", "properties": {"command": {"type": "string", "description": "What to do. " * 40}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It does one thing. " * 30, "parameters": SCHEMA}}
    for name in (*(f"tool_{number}" for number in range(19)), "bash")
]
# The request, and how many are sent in a round.
LOADS = {
    "2 KB": (request(2) | {"tools": TOOLS[-1:]}, 1500),
    "200 KB with 20 tools, streamed": (request(180, stream=True) | {"tools": TOOLS}, 300),
}
HOOK_CALL = {"session_id": "benchmark", "cwd": "/shop", "tool_name": "Bash", "tool_input": {"command": "make test"}}
DETECTORS = {"sensitive": {"detect": ["card", "iban", "us_ssn", "credentials"]}}


def measure() -> Iterator[Figure]:
    with (
        stage.provider() as provider,
        stage.broker(provider, POLICY) as broker,
        stage.broker(provider, POLICY, data_classes=DETECTORS) as detecting,
    ):

        def target(path: str, body: object, expected: bytes, by: str, headers: dict[str, str], at=broker) -> Target:
            headers = {"Authorization": f"Bearer {at.key(by)}", **headers}
            return Target(f"{at.url}/llm/{path}", at.process.pid, body, expected, headers)

        for load, (body, count) in LOADS.items():
            call = partial(target, "v1/chat/completions", body, b'"bash"')
            targets = call("app", {}), call("developer", SESSION), call("tester", SESSION), call("app", {}, detecting)
            plain, gated, by_pattern, searched = in_turns(*(partial(cpu_ms_each, each, count) for each in targets))
            baseline = ("with no session and no rules", plain)
            yield Figure(f"Session's model call, {load}, with a judged call, CPU", gated, "ms", baseline, 1 / 1.2)
            yield Figure("The same, with a regular expression among the rules", by_pattern, "ms", baseline, 1 / 1.2)
            yield Figure(f"Model call, {load}, with four detectors, CPU", searched, "ms", ("with none", plain))
        hook = target("hooks/claude", HOOK_CALL, b"{}", "developer", {})
        yield Figure("Hook, judged and recorded, median latency", median_ms(hook, 500), "ms", at_most=5)
        yield Figure("Hook, judged and recorded, CPU", cpu_ms_each(hook, 3000), "ms")
