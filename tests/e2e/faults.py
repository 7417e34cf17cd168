"""A seeded run of tasks through faults, and the promises that must hold afterwards.

Run a long one with `python -m tests.e2e.faults cluster --tasks 1000 --faults 20`.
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
from itertools import cycle, islice
from pathlib import Path

import httpx2

from broker.config.load import load_config
from broker.ledger.verify import verify
from broker.store import write_once
from broker.testing import LocalBroker, ScriptedProvider, calls, says
from broker.util.ids import new_id
from tests.support import OPEN_POLICY, PRICE, agents, assert_nothing_held, eventually, file_of, servers, sql

HEARTBEAT_TIMEOUT_S = 3
CALL_NANO = 100 * 1000 + 20 * 5000
TIGHT_EVERY = 4
NEW_MODEL_EVERY = 3
ROLLOUT_TASKS = 12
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
    def __init__(self, folder, tasks, faults, seed, *, postgres=None, temporal=None, s3=None):
        self.folder, self.size, self.fault_count, self.seed = folder, tasks, faults, seed
        self.postgres, self.temporal, self.s3 = postgres, temporal, s3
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
            config = self.config()
            self.nodes = [
                stack.enter_context(LocalBroker(self.folder / f"node{n}", config, OPEN_POLICY, own_process=True))
                for n in range(3 if self.temporal else 1)
            ]
            self.http.headers["Authorization"] = f"Bearer {self.nodes[0].key('app')}"
            kinds = [self.kill, self.freeze, self.stop_postgres, self.stop_temporal, self.roll_out]
            plan = list(islice(cycle(kinds), self.fault_count)) if self.temporal else [self.kill] * self.fault_count
            plan += [] if self.temporal else [self.fill_disk]
            self.chance.shuffle(plan)
            with ThreadPoolExecutor(8) as callers:
                submissions = []
                for number, fault in enumerate(plan):
                    before = len(self.provider.asked)
                    wave = range(number * self.size // len(plan), (number + 1) * self.size // len(plan))
                    submissions += [callers.submit(self.submit, order) for order in wave]
                    # Each fault strikes while work is under way.
                    enough = before + self.chance.randint(1, len(wave))
                    eventually(lambda enough=enough: len(self.provider.asked) >= enough, 120)
                    fault()
                    self.seen[fault.__name__] += 1
                accepted = [submission.result() for submission in submissions]
            self.wait_for_the_end()
            return self.check([*accepted, *self.extra])

    def config(self):
        config = {
            "providers": {"scripted": self.provider.config("openai-chat") | {"timeout_s": 3}},
            "models": {"fast": {"provider": "scripted", "name": "s", "price": PRICE, "max_output_tokens": 200}},
            "executors": {"loop": {"adapter": "loop", "model": "fast"}},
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
            config["routes"] = [{"executors": ["loop"]}]
        return config

    def script(self, asked):
        order = asked.prompt
        self.asked[order] += 1
        edit = {"path": "log", "old": "|", "new": "edited|"}
        refund = next((name for name in asked.tools if name.endswith("refund")), "till_refund")
        turn = [calls("edit_file", edit), calls(refund, {"order": order}), says("Refunded.")][min(asked.step, 2)]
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
        body = {"input": f"order-{order}", "files": {"log": "|"}, "labels": labels}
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
            booked[tasks[row["task_id"]]["title"]] += row["type"] == "model"
            charged[tasks[row["task_id"]]["title"]] += row["cost"]
        for order, count in Counter(served.asked.prompt for served in self.provider.served).items():
            assert booked[order] >= count and charged[order] >= count * CALL_NANO, order
        tight = sum(row["cost"] for row in rows if json.loads(row["labels"])["tight"] == "yes")
        assert 0 < tight <= self.tight_nano
        assert write_once(load_config(node.config_path), verify).ok

        endings = Counter(task["stop_reason"] for task in tasks.values())
        assert endings["done"] > self.size / 2, endings
        assert not endings.keys() & {"denied", "interrupted"}, endings
        results = sql(node, "SELECT data FROM events WHERE type = 'task.ended'")
        ends = [json.loads(row["data"]) for row in results]
        errors = Counter(end["error"] for end in ends if end["stop_reason"] == "error")
        assert [error for error in errors if "model 'new'" in error] == []
        resumed = sql(node, "SELECT COUNT(*) AS n FROM events WHERE type = 'attempt.resumed'")[0]["n"]
        return {
            "faults": dict(self.seen),
            "accepted": len(tasks),
            "endings": dict(endings),
            "errors": dict(errors),
            "resumed": resumed,
            "refunds": len(paid),
            "provider_calls": len(self.provider.served),
            "ledger_rows": dict(Counter(f"{row['type']}/{row['basis']}" for row in rows)),
            "tight_budget_used": str(round(Decimal(tight) / self.tight_nano, 3)),
        }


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
        run = FaultRun(folder, options.tasks, options.faults or (20 if started else 100), options.seed, **started)
        print(json.dumps(run.run(), indent=2))


if __name__ == "__main__":
    main()
