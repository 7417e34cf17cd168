"""A policy decision as the rules grow, and what waiting for approval costs."""

import statistics
import time
from collections.abc import Callable, Iterator

import casbin

from benchmarks import load, stage
from benchmarks.figures import Figure
from broker.policy import Actor
from broker.policy.load import parse_policy

WAITING = 10_000
RULES_PER_TEAM = 5
PLAIN_MODEL = """
[request_definition]
r = sub, act, obj, args
[policy_definition]
p = sub, act, obj, eft, cond
[role_definition]
g = _, _
[policy_effect]
e = some(where (p.eft == allow)) && !some(where (p.eft == deny))
[matchers]
m = g(r.sub, p.sub) && r.act == p.act && keyMatch(r.obj, p.obj) && eval(p.cond)
"""


def measure() -> Iterator[Figure]:
    small, large = _uncached_us(20), _uncached_us(10_000)
    work = "Uncached decision, 10,000 rules"
    yield Figure(work, large, "us", ("20 rules", small), times_less=0.5)
    yield Figure(work, large, "us", ("plain Casbin enforce", _plain_us(10_000)), times_less=500)
    yield Figure("Loading 10,000 rules", _cpu_us(lambda _: parse_policy(_files(10_000)), 3) / 1000, "ms")
    yield from _waiting()


def _rules(count: int) -> Iterator[tuple[str, str, str, str, str]]:
    for team in range(count // RULES_PER_TEAM):
        yield f"team:{team}", "submit", "kind/*", "allow", ""
        yield f"team:{team}", "run", "executor/loop", "allow", ""
        yield f"team:{team}", "call", "model/*", "allow", ""
        yield f"team:{team}", "call", "tool/crm.*", "allow", ""
        yield f"team:{team}", "call", "tool/crm.*", "deny", f"args.amount > {100 + team}"


def _links(count: int) -> list[tuple[str, str]]:
    return [(f"app{team}", f"team:{team}") for team in range(count // RULES_PER_TEAM)]


def _files(count: int) -> dict[str, str]:
    lines = [*(("p", *rule) for rule in _rules(count)), *(("g", *link) for link in _links(count))]
    return {"policy.csv": "\n".join(", ".join(line) for line in lines)}


def _uncached_us(count: int) -> float:
    policy, teams = parse_policy(_files(count)), count // RULES_PER_TEAM

    def decide(turn: int) -> None:
        """A new object and a new group each time, so that no remembered answer or role set fits."""
        actor = Actor(f"app{turn % teams}", (f"group{turn}",))
        assert policy.decide(actor, "call", f"tool/crm.{turn}", {"args": {"amount": 50}}).allowed

    return _cpu_us(decide, 4000)


def _plain_us(count: int) -> float:
    enforcer = casbin.Enforcer(casbin.Enforcer.new_model(text=PLAIN_MODEL))
    enforcer.add_policies([[*rule[:4], f"r.{rule[4]}" if rule[4] else "True"] for rule in _rules(count)])
    for link in _links(count):
        enforcer.add_grouping_policy(*link)

    def decide(turn: int) -> None:
        assert enforcer.enforce(f"app{turn}", "call", f"tool/crm.{turn}", {"amount": 50})

    return _cpu_us(decide, 3)


def _cpu_us(work: Callable[[int], object], count: int) -> float:
    started = time.process_time()
    for turn in range(count):
        work(turn)
    return (time.process_time() - started) / count * 10**6


def _waiting() -> Iterator[Figure]:
    policy = stage.POLICY + "p, *, submit, kind/*, ask\np, junior, approve, *, allow, task.max_cost_usd < 1\n"
    with stage.provider() as provider_url, stage.broker(provider_url, policy) as broker:
        pid, headers = broker.process.pid, {"Authorization": f"Bearer {broker.key('app')}"}
        target = load.Target(f"{broker.url}/v1/tasks?wait=60", pid, {"input": "Refund it."}, b'"approval"', headers)
        load.send(target, load.CONCURRENCY, load.CONCURRENCY)
        before = load.resident_mb(pid)
        load.send(target, WAITING, load.CONCURRENCY)
        yield Figure(
            "Memory added by 10,000 tasks waiting for approval", load.resident_mb(pid) - before, "MB", at_most=20
        )

        for work, who, path in (
            ("A page of 100 approvals, of 10,000", "admin", "/v1/approvals"),
            ("Counting 10,000 approvals", "admin", "/v1/approvals/count"),
            ("Counting 10,000 approvals under a condition", "junior", "/v1/approvals/count"),
        ):
            replies = [broker.client(who).get(path).raise_for_status() for _ in range(3)]
            yield Figure(work, statistics.median(reply.elapsed.total_seconds() for reply in replies) * 1000, "ms")
