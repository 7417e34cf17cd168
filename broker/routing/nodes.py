"""The nodes of a cluster: which are alive, which config each has, and what each can run."""

import asyncio
import hashlib
import logging
import os
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from importlib.metadata import version

import orjson

from broker.journal import tasks
from broker.routing.executors import Executor
from broker.runtime import Runtime, RuntimeRef
from broker.sandbox import backends
from broker.store import Db, Signal, Store, StoreUnavailable
from broker.util import clock
from broker.util.ids import new_id
from broker.util.jsontext import dumps

log = logging.getLogger(__name__)

CHANGED = "nodes"
BEATS_PER_TIMEOUT = 4
MAX_BEAT_MS = 2000
REMEMBERED_MS = 300_000
"""A node that has gone may only be restarting, so tasks still queue for what it could run."""
PER_NODE = {"data_dir", "policies", "database", "cluster", "max_running_tasks", "drain_s"}
"""Settings that may differ between nodes which have the same config version."""


@dataclass(slots=True)
class Profile:
    """What a node tells the others about itself."""

    name: str = ""
    url: str | None = None
    release: str = ""
    started_ms: int = 0
    config_version: str = ""
    """Of the config, policy, playbooks and skills."""
    policy_version: str = ""
    tools_version: str = ""
    """Of the policy and the connectors, which decide what tools a task is offered."""
    tools_since_ms: int = 0
    executors: dict[str, str | None] = field(default_factory=dict)
    """Those that it is meant to run, each with the reason why it cannot."""
    sandbox_problem: str | None = None
    image_problem: str | None = None
    reload_error: str | None = None

    def runs(self, executor: str) -> bool:
        return self.executors.get(executor, "") is None


@dataclass(slots=True)
class Node:
    """One row of the nodes table."""

    id: str
    seen_ms: int
    has_stopped: bool
    profile: Profile


_PROFILE_FIELDS = {each.name for each in fields(Profile)}


class Nodes:
    """This node's place among the others. A single server has none, and writes nothing here."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, only: Collection[str] | None) -> None:
        self.id = new_id("node")
        self._store, self._runtime_ref, self._only = store, runtime_ref, only
        cluster = runtime_ref.current.config.cluster
        self.is_cluster = cluster is not None
        timeout_ms = int(cluster.heartbeat_timeout_s * 1000) if cluster else 0
        self._beat_ms = min(timeout_ms // BEATS_PER_TIMEOUT, MAX_BEAT_MS)
        self._silence_ms = timeout_ms - self._beat_ms
        """Under Temporal's timeout, so that a dead node's task is taken over as soon as Temporal offers it."""
        self._started_ms = runtime_ref.current.loaded_ms
        self._described: tuple[Runtime, Profile] | None = None
        self._others: Sequence[Node] = ()
        """As of the last heartbeat."""
        self._last_beat_ms = clock.now_ms()
        self._gap = (0, 0)
        """From when to when this node's own heartbeats last stopped."""
        self._due = Signal()
        self.dropped: set[str] = set()
        """Tasks whose run broke off here. The next heartbeat frees them for other nodes."""

    @property
    def profile(self) -> Profile:
        runtime, described = self._runtime_ref.current, self._described
        if described is None or described[0] is not runtime:
            profile = self._describe(runtime)
            if described and described[1].tools_version == profile.tools_version:
                profile.tools_since_ms = described[1].tools_since_ms
            self._described = described = runtime, profile
        described[1].reload_error = self._runtime_ref.reload_error
        return described[1]

    async def join(self) -> None:
        self._store.subscribe(CHANGED, lambda _: self._due.set())
        await asyncio.to_thread(backends.probe, self._runtime_ref.current.config)
        await self._store.write(self._beat, is_news=True)

    def configure(self, runtime: Runtime) -> None:
        """The others hear of a reload before any task that is admitted after it."""
        if self.is_cluster:
            self._store.write_behind(self._beat, is_news=True)

    async def keep_beating(self) -> None:
        while True:
            await self._due.next(self._beat_ms / 1000)
            try:
                self.dropped -= await self._store.write(self._beat)
            except Exception as error:
                log.warning("a heartbeat was not written", extra={"error": str(error)})

    async def leave(self) -> None:
        with suppress(StoreUnavailable):
            await self._store.write(self._beat, is_news=True, has_stopped=True)

    def drop(self, task_id: str) -> None:
        self.dropped.add(task_id)
        self._due.set()

    def others(self, db: Db) -> list[Node]:
        """Those that have gone are among them, for as long as they are remembered."""
        rows = db.all("SELECT * FROM nodes WHERE id <> ? AND seen_ms > ?", self.id, clock.now_ms() - REMEMBERED_MS)
        return [Node(row["id"], row["seen_ms"], bool(row["has_stopped"]), _profile(row["profile"])) for row in rows]

    def is_alive(self, node: Node) -> bool:
        return not node.has_stopped and clock.now_ms() - node.seen_ms < self._silence_ms

    def may_be_alive(self, node: Node) -> bool:
        """Time in which this node could not write either does not count: the other's heartbeat may be next in line."""
        now_ms, (gap_from_ms, gap_to_ms) = clock.now_ms(), self._gap
        is_just_back = now_ms < gap_to_ms + self._silence_ms
        as_of_ms = gap_from_ms if is_just_back else min(now_ms, self._last_beat_ms + self._beat_ms)
        return not node.has_stopped and as_of_ms - node.seen_ms < self._silence_ms

    def problem(self, executor: Executor) -> str | None:
        """Why no node can run it. With no node that is meant to, its tasks queue until one comes."""
        if not self.is_cluster:
            return executor.problem
        problems = [each.executors[executor.name] for each in self._profiles() if executor.name in each.executors]
        return problems[0] if problems and all(problems) else None

    def sandbox_problem(self, executor: str) -> str | None:
        """Why none of the nodes that run this executor has a sandbox."""
        if not self.is_cluster:
            return backends.problem(self._runtime_ref.current.config)
        problems = [each.sandbox_problem for each in self._profiles() if each.runs(executor)]
        return problems[0] if problems and all(problems) else None

    def _profiles(self) -> list[Profile]:
        return [self.profile, *(node.profile for node in self._others)]

    def _beat(self, db: Db, *, is_news: bool = False, has_stopped: bool = False) -> set[str]:
        """Returns the tasks that it has freed."""
        now_ms, dropped = clock.now_ms(), self.dropped.copy()
        db.run(
            "INSERT INTO nodes (id, seen_ms, has_stopped, profile) VALUES (?, ?, ?, ?) ON CONFLICT (id) "
            "DO UPDATE SET seen_ms = excluded.seen_ms, has_stopped = excluded.has_stopped, profile = excluded.profile",
            self.id,
            now_ms,
            has_stopped,
            dumps(self.profile),
        )
        tasks.disown(db, dropped, self.id)
        if is_news:
            db.run("DELETE FROM nodes WHERE seen_ms <= ?", now_ms - REMEMBERED_MS)
            db.announce(CHANGED)
        if now_ms - self._last_beat_ms > 2 * self._beat_ms:
            self._gap = self._last_beat_ms, now_ms
        self._last_beat_ms, self._others = now_ms, self.others(db)
        return dropped

    def _describe(self, runtime: Runtime) -> Profile:
        settings, policy = runtime.config.model_dump(exclude=PER_NODE), runtime.policy.version
        executors = runtime.executors.values()
        return Profile(
            name=f"{socket.gethostname()}:{os.getpid()}",
            url=runtime.config.url_for_agents,
            release=version("harness-broker"),
            started_ms=self._started_ms,
            config_version=fingerprint([settings, policy, *playbooks_and_skills(runtime).values()])[:12],
            policy_version=policy,
            tools_version=fingerprint([policy, sorted(runtime.config.connectors)])[:12],
            tools_since_ms=clock.now_ms(),
            executors={each.name: each.problem for each in executors if self._only is None or each.name in self._only},
            sandbox_problem=backends.problem(runtime.config),
            image_problem=backends.image_problem(runtime.config),
        )


def _profile(stored: str) -> Profile:
    return Profile(**{name: value for name, value in orjson.loads(stored).items() if name in _PROFILE_FIELDS})


def playbooks_and_skills(runtime: Runtime) -> dict[str, object]:
    """What counts towards a version of the config beside its file."""
    return {
        "playbooks": {kind: playbook.version for kind, playbook in runtime.playbooks.items()},
        "skills": {name: [skill.description, skill.body] for name, skill in runtime.skills.items()},
    }


def fingerprint(settings: object) -> str:
    """A `Secret` prints as stars, so this says nothing of it."""
    return hashlib.sha256(orjson.dumps(settings, default=str, option=orjson.OPT_NON_STR_KEYS)).hexdigest()[:16]
