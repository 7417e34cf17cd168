"""A seeded run of tasks through faults, and the promises that must hold afterwards.

Most are plain. Among them are tasks that wait for a slot, run a command in a container or deliver a pull request, and a
session's translated calls. Run a long one with `python -m tests.e2e.faults cluster --tasks 1000 --faults 20`.
"""

import argparse
import json
import random
import resource
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from itertools import count, cycle, islice, takewhile
from pathlib import Path

import httpx2

from broker.config.load import load_config
from broker.ledger.verify import verify
from broker.store import write_once
from broker.testing import LocalBroker, ScriptedProvider, calls, says
from broker.testing.gitea import LocalGitea, Repository
from broker.util.ids import new_id
from tests.support import (
    OPEN_POLICY,
    PRICE,
    agents,
    assert_nothing_held,
    eventually,
    file_of,
    items,
    podman,
    servers,
    sql,
)

HEARTBEAT_TIMEOUT_S = 3
CALL_NANO = 100 * 1000 + 20 * 5000
TIGHT_EVERY = 4
NEW_MODEL_EVERY = 3
ROLLOUT_TASKS = 12
SORTS = {2: "slot", 3: "slot", 4: "container", 6: "delivery"}
"""By an order's place in each twelve. None of these is under the tight budget."""
RULES = """\
p, app, connect, host/127.0.0.1, allow
p, app, deliver, repo/*, allow
p, app, call, tool/shell, deny, args.command.startsWith('rm')
"""
BASH = {"name": "bash", "input_schema": {"type": "object", "properties": {"command": {"type": "string"}}}}
DATABASE_OUTAGE_S, TEMPORAL_OUTAGE_S, ROLLOUT_S = 2.5, 10, 6


@contextmanager
def full_disk(node):
    """For this one process, no file can take another byte."""
    before = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, before)


class FaultRun:
    def __init__(self, folder, tasks, faults, seed, *, gitea, postgres=None, temporal=None, s3=None):
        self.folder, self.size, self.fault_count, self.seed = folder, tasks, faults, seed
        self.gitea, self.postgres, self.temporal, self.s3 = gitea, postgres, temporal, s3
        self.repo = Repository(gitea, new_id("shop"), {"log": "|"})
        self.session_replies = {}
        self.chance, self.asked, self.seen = random.Random(seed), Counter(), Counter()
        self.extra = []
        """The tasks that faults submit for themselves."""
        # It has room for the worst case of a few calls, and for well under what its tasks would like to spend.
        self.tight_nano = 15_000_000 + tasks // TIGHT_EVERY * CALL_NANO

    def run(self):
        with ExitStack() as stack:
            self.provider = stack.enter_context(ScriptedProvider(self.script))
            self.till = stack.enter_context(agents.served("till.py"))
            self.http = stack.enter_context(httpx2.Client(timeout=5, trust_env=False))
            stack.enter_context(podman.own_store())
            config, policy = self.config(), OPEN_POLICY + RULES
            self.nodes = [
                stack.enter_context(LocalBroker(self.folder / f"node{n}", config, policy, own_process=True))
                for n in range(3 if self.temporal else 1)
            ]
            self.http.headers["Authorization"] = f"Bearer {self.nodes[0].key('app')}"
            kinds = [self.kill, self.freeze, self.stop_postgres, self.stop_temporal, self.roll_out]
            plan = list(islice(cycle(kinds), self.fault_count)) if self.temporal else [self.kill] * self.fault_count
            plan += [] if self.temporal else [self.fill_disk]
            self.chance.shuffle(plan)
            with ThreadPoolExecutor(8) as callers:
                submissions, session_calls = [], []
                for number, fault in enumerate(plan):
                    before = len(self.provider.asked)
                    wave = range(number * self.size // len(plan), (number + 1) * self.size // len(plan))
                    submissions += [callers.submit(self.submit, order) for order in wave]
                    session_calls += [callers.submit(self.call_in_session, order) for order in wave[::3]]
                    # Each fault strikes while work is under way.
                    enough = before + self.chance.randint(1, len(wave))
                    eventually(lambda enough=enough: len(self.provider.asked) >= enough, 120)
                    fault()
                    self.seen[fault.__name__] += 1
                accepted = [submission.result() for submission in submissions]
                for call in session_calls:
                    call.result()
            self.wait_for_the_end()
            return self.check([*accepted, *self.extra])

    def config(self):
        loop = {"adapter": "loop", "model": "fast"}
        config = {
            "providers": {"scripted": self.provider.config("openai-chat") | {"timeout_s": 3}},
            "models": {"fast": {"provider": "scripted", "name": "s", "price": PRICE, "max_output_tokens": 200}},
            "executors": {"loop": loop, "one-slot": loop | {"max_running": 1}},
            "routes": [{"kind": "slot", "executors": ["one-slot"]}, {"executors": ["loop"]}],
            "environments": {"image": {"image": podman.IMAGE}},
            "forges": {"code": self.gitea.as_forge() | {"for": ["app"]}},
            "connectors": {"till": {"url": f"{self.till}/mcp"}},
            "budgets": {"tight": {"for": "label:tight=yes", "limit_usd": self.tight_nano / 10**9, "per": "total"}},
            "max_wait_s": 2,
        }
        if self.temporal:
            cluster = {"temporal": self.temporal.address, "name": new_id("faults"), "storage": self.s3.config()}
            config["cluster"] = cluster | {"heartbeat_timeout_s": HEARTBEAT_TIMEOUT_S}
            config["database"] = self.postgres.new_database()
            config["models"]["new"] = config["models"]["fast"]
            sleep = ["sleep", str(TEMPORAL_OUTAGE_S)]
            config["executors"]["command"] = {"adapter": "command", "command": sleep, "cost_usd": 0}
        return config

    def script(self, asked):
        order = asked.prompt
        self.asked[order] += 1
        edit = {"path": "log", "old": "|", "new": "edited|"}
        first = calls("edit_file", edit)
        if order.endswith("container"):
            first = calls("shell", {"command": "sleep 0.5; sed -i 's/|/edited|/' log"})
        elif order.startswith("session"):
            first = calls("bash", {"command": order.partition(" ")[2]})
        refund = next((name for name in asked.tools if name.endswith("refund")), "till_refund")
        turn = [first, calls(refund, {"order": order}), says("Refunded.")][min(asked.step, 2)]
        luck = random.Random(f"{self.seed}/{order}/{self.asked[order]}").random()
        if luck < 0.02:
            self.seen["provider_hangs"] += 1
            return replace(turn, delay_s=60)
        if luck < 0.06:
            self.seen["provider_cuts"] += 1
            return replace(turn, drop_after=2)
        return replace(turn, delay_s=luck / 4)

    def submit(self, order):
        """As a careful caller does: again under the same key, at any node, until one says yes."""
        labels = {"tight": "yes" if order % TIGHT_EVERY == 1 else "no"}
        sort = SORTS.get(order % 12, "plain")
        body = {"input": f"order-{order} {sort}", "kind": sort, "files": {"log": "|"}, "labels": labels}
        if sort == "container":
            body["workspace"] = {"environment": "image"}
        elif sort == "delivery":
            body |= {"files": {}, "workspace": {"git": self.repo.url}, "deliver": "pull_request"}
        if self.temporal and order % NEW_MODEL_EVERY == 0:
            body["model"] = "new"
        for attempt in range(order, order + 2000):
            url = f"{self.nodes[attempt % len(self.nodes)].url}/v1/tasks"
            with suppress(httpx2.TransportError):
                reply = self.http.post(url, json=body, headers={"Idempotency-Key": str(order)})
                if reply.status_code != 503 and reply.json().get("code") != "unknown_model":
                    assert reply.status_code in (201, 402), reply.text
                    return reply.json()["id"] if reply.status_code == 201 else None
            time.sleep(0.1)
        raise AssertionError("no node ever took the task")

    def call_in_session(self, order):
        """In Anthropic's format, to a model that speaks OpenAI's, until a whole reply comes. Half are forbidden."""
        prompt = f"session-{order} {'rm' if order % 2 else 'ls'} {order}"
        body = {"model": "fast", "max_tokens": 200, "stream": True, "tools": [BASH]}
        body["messages"] = [{"role": "user", "content": prompt}]
        for attempt in range(order, order + 2000):
            url, received = f"{self.nodes[attempt % len(self.nodes)].url}/llm/v1/messages", ""
            with (
                suppress(httpx2.TransportError),
                self.http.stream("POST", url, json=body, headers={"Broker-Session": prompt}) as reply,
            ):
                assert reply.status_code in (200, 502, 503, 504), reply.read()
                for text in reply.iter_text():
                    received += text
            self.session_replies[prompt] = self.session_replies.get(prompt, "") + received
            if "message_stop" in received:
                return
            time.sleep(0.1)
        raise AssertionError("no node ever answered the session")

    def kill(self):
        node = self.chance.choice(self.nodes)
        node.kill()
        node.start()

    def freeze(self):
        node = self.chance.choice(self.nodes)
        node.process.send_signal(signal.SIGSTOP)
        time.sleep(HEARTBEAT_TIMEOUT_S + 4)
        node.process.send_signal(signal.SIGCONT)

    def stop_postgres(self):
        self.outage(self.postgres, DATABASE_OUTAGE_S)

    def stop_temporal(self):
        self.outage(self.temporal, TEMPORAL_OUTAGE_S)

    def outage(self, server, seconds):
        """A task that cannot resume is at work throughout, and has to succeed."""
        node, body = self.chance.choice(self.nodes), {"input": "Sleep.", "executor": "command"}
        self.extra.append(task_id := self.http.post(f"{node.url}/v1/tasks", json=body, timeout=60).json()["id"])

        def status():
            return self.http.get(f"{node.url}/v1/tasks/{task_id}", timeout=60).json()["status"]

        eventually(lambda: status() != "queued")
        time.sleep(1)
        server.stop()
        time.sleep(seconds)
        server.start()
        eventually(lambda: status() not in ("queued", "running"))
        assert status() == "succeeded"

    def roll_out(self):
        """Some nodes go back to a config without the tight budget and the new model, and then catch up."""
        behind = self.chance.sample(self.nodes, self.chance.randint(1, len(self.nodes) - 1))
        current = self.nodes[0].config_path.read_text()
        older = (config := json.loads(current)) | {"budgets": {}, "models": {"fast": config["models"]["fast"]}}
        for node in behind:
            node.config_path.write_text(json.dumps(older))
        admin = behind[0].client("admin")
        eventually(lambda: any("configs differ" in warning for warning in admin.get("/v1/nodes").json()["warnings"]))
        with ThreadPoolExecutor(4) as callers:
            first = self.size + len(self.extra)
            self.extra += callers.map(self.submit, range(first, first + ROLLOUT_TASKS))
        time.sleep(ROLLOUT_S)
        for node in behind:
            node.config_path.write_text(current)

    def fill_disk(self):
        [node] = self.nodes
        with full_disk(node):
            assert self.http.post(f"{node.url}/v1/tasks", json={"input": "refused"}).status_code == 503
            time.sleep(2)

    def wait_for_the_end(self):
        def is_over():
            time.sleep(0.5)
            return not sql(self.nodes[0], "SELECT id FROM tasks WHERE ended_ms IS NULL LIMIT 1")

        eventually(is_over, 90 + self.size / 4)
        # A session's call has no task to take it over, so a hold that a kill has left waits minutes to expire.
        sql(self.nodes[0], "UPDATE holds SET expires_ms = 1 WHERE task_id = ''")
        eventually(lambda: not sql(self.nodes[0], "SELECT id FROM holds WHERE task_id = ''"))

    def check(self, accepted):
        node = self.nodes[0]
        tasks = {row["id"]: row for row in sql(node, "SELECT * FROM tasks")}
        assert sorted(tasks) == sorted(filter(None, accepted))
        once = dict.fromkeys(tasks, 1)
        for query in ("events WHERE type = 'task.ended'", "ledger WHERE type = 'outcome'"):
            assert Counter(row["task_id"] for row in sql(node, f"SELECT task_id FROM {query}")) == once

        paid = Counter(self.http.get(f"{self.till}/paid").json())
        assert set(paid.values()) == {1}
        for task in islice(tasks.values(), 0, None, max(self.size // 100, 1)):
            assert file_of(node, task, "log") in ("|", "edited|", None)

        assert_nothing_held(node)
        rows = sql(node, "SELECT * FROM ledger WHERE type IN ('model', 'adjustment')")
        booked, charged = Counter(), Counter()
        for row in rows:
            prompt = row["session"] or tasks[row["task_id"]]["title"]
            booked[prompt] += row["type"] == "model"
            charged[prompt] += row["cost"]
        for order, served in Counter(call.asked.prompt for call in self.provider.served).items():
            assert booked[order] >= served and charged[order] >= served * CALL_NANO, order
        tight = sum(row["cost"] for row in rows if json.loads(row["labels"]).get("tight") == "yes")
        assert 0 < tight <= self.tight_nano
        assert write_once(load_config(node.config_path), verify).ok

        endings = Counter(task["stop_reason"] for task in tasks.values())
        assert endings["done"] > self.size / 2, endings
        assert not endings.keys() & {"denied", "interrupted"}, endings
        results = sql(node, "SELECT data FROM events WHERE type = 'task.ended'")
        ends = [json.loads(row["data"]) for row in results]
        errors = Counter(end["error"] for end in ends if end["stop_reason"] == "error")
        # Only a provider that fails again and again may fail a task.
        assert [error for error in errors if "The reply of provider" not in error] == []
        self.check_sessions()
        pulls = self.check_pull_requests(tasks)
        eventually(lambda: not podman.podman("ps", "--all", "--quiet"))
        done = Counter(task["kind"] for task in tasks.values() if task["stop_reason"] == "done")
        assert done.keys() >= set(SORTS.values()), (done, errors)
        resumed = sql(node, "SELECT COUNT(*) AS n FROM events WHERE type = 'attempt.resumed'")[0]["n"]
        return {
            "faults": dict(self.seen),
            "accepted": len(tasks),
            "endings": dict(endings),
            "done": dict(done),
            "session_calls": len(self.session_replies),
            "pull_requests": pulls,
            "errors": dict(errors),
            "resumed": resumed,
            "refunds": len(paid),
            "provider_calls": len(self.provider.served),
            "ledger_rows": dict(Counter(f"{row['type']}/{row['basis']}" for row in rows)),
            "tight_budget_used": str(round(Decimal(tight) / self.tight_nano, 3)),
        }

    def check_sessions(self):
        """No forbidden call has reached the agent, even in part, and each other one is on record."""
        admin = self.nodes[0].client("admin")
        for session in items(admin, "/v1/sessions"):
            is_allowed = " ls " in session["name"]
            assert ('"tool_use"' in self.session_replies[session["name"]]) == is_allowed, session
            judged = items(admin, f"/v1/sessions/{session['id']}/calls")
            assert {call["effect"] for call in judged} == {"allow" if is_allowed else "deny"}, session
        assert len(items(admin, "/v1/sessions")) == len(self.session_replies)

    def check_pull_requests(self, tasks):
        """Each delivered change is one commit in one pull request, which the broker knows of."""
        pages = (self.repo.get(f"/pulls?state=all&page={page}") for page in count(1))
        pulls = [pull for page in takewhile(bool, pages) for pull in page]
        known = sql(self.nodes[0], "SELECT task_id, url FROM pull_requests")
        assert sorted(pull["html_url"] for pull in pulls) == sorted(row["url"] for row in known)
        changed = [
            task["id"]
            for task in tasks.values()
            if (task["kind"], task["stop_reason"]) == ("delivery", "done")
            and file_of(self.nodes[0], task, "log") != "|"
        ]
        assert sorted(row["task_id"] for row in known) == sorted(changed)
        for pull in pulls:
            assert len(self.repo.get(f"/pulls/{pull['number']}/commits")) == 1
            assert self.repo.read("log", pull["head"]["sha"]) == "edited|"
        return len(pulls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["embedded", "cluster"])
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--faults", type=int, help="Default: 100 kills when embedded, 20 faults in a cluster.")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    kinds = {"postgres": servers.Postgres, "temporal": servers.Temporal, "s3": servers.S3}
    with ExitStack() as stack:
        started = {name: stack.enter_context(kind()) for name, kind in kinds.items() if options.mode == "cluster"}
        print("The nodes' logs are in", folder := Path(tempfile.mkdtemp(prefix="broker-faults-")), flush=True)
        faults, gitea = options.faults or (20 if started else 100), stack.enter_context(LocalGitea(folder / "gitea"))
        run = FaultRun(folder, options.tasks, faults, options.seed, gitea=gitea, **started)
        print(json.dumps(run.run(), indent=2))


if __name__ == "__main__":
    main()
