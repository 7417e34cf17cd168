"""The nodes as an operator sees them, with a warning for each way in which they differ."""

from collections.abc import Callable, Iterator, Sequence

from broker.identity import Caller
from broker.routing.nodes import Node
from broker.schemas.operations import NodeList, NodeView
from broker.services import Services
from broker.util import clock


async def listing(services: Services, caller: Caller) -> NodeList:
    await services.authority.require(caller, "read", "metrics")
    nodes = services.router.nodes
    others = await services.store.read(nodes.others) if nodes.is_cluster else []
    views = [_view(Node(nodes.id, clock.now_ms(), False, nodes.profile), is_alive=True)]
    views += [_view(node, is_alive=nodes.is_alive(node)) for node in others if not node.has_stopped]
    views.sort(key=lambda view: (view.status, view.name, view.id))
    if not services.authority.decide(caller, "admin", "policy").allowed:
        # The reason may quote the files.
        for view in views:
            view.reload_error = view.reload_error and "It takes `admin policy` to see why."
    alive = [view for view in views if view.status == "alive"]
    return NodeList(items=views, warnings=list(_warnings(alive, list(services.runtime.executors))))


def _view(node: Node, *, is_alive: bool) -> NodeView:
    profile = node.profile
    return NodeView(
        id=node.id,
        name=profile.name,
        status="alive" if is_alive else "silent",
        release=profile.release,
        started_at=clock.to_iso(profile.started_ms),
        seen_at=clock.to_iso(node.seen_ms),
        config_version=profile.config_version,
        policy_version=profile.policy_version,
        executors=[name for name in profile.executors if profile.runs(name)],
        unavailable={name: problem for name, problem in profile.executors.items() if problem},
        has_sandbox=profile.sandbox_problem is None,
        reload_error=profile.reload_error,
    )


def _warnings(alive: Sequence[NodeView], executors: Sequence[str]) -> Iterator[str]:
    if versions := _split(alive, lambda node: node.config_version):
        yield f"The nodes' configs differ: {versions}. Unless a rollout is under way, give them all the same files."
    if releases := _split(alive, lambda node: node.release):
        yield f"The nodes' releases differ: {releases}."
    for node in alive:
        if node.reload_error:
            yield f"{node.name} has refused an edit, and keeps its last good config. {node.reload_error}"
        for name, problem in node.unavailable.items():
            yield f"{node.name} cannot run executor {name!r}. {problem}"
    if any(node.has_sandbox for node in alive if node.executors):
        for node in alive:
            if node.executors and not node.has_sandbox:
                yield f"{node.name} has no sandbox, so tasks get no shell there. Run `broker doctor` on it."
    for name in executors:
        if not any(name in node.executors or name in node.unavailable for node in alive):
            yield f"No node runs executor {name!r}, so its tasks stay queued. Start a worker for it."


def _split(nodes: Sequence[NodeView], value: Callable[[NodeView], str]) -> str | None:
    """Which nodes have which value, unless all have the same."""
    groups: dict[str, list[str]] = {}
    for node in nodes:
        groups.setdefault(value(node), []).append(node.name)
    return "; ".join(f"{each} on {', '.join(names)}" for each, names in groups.items()) if len(groups) > 1 else None
