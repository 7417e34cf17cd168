"""Proves what an executor claims, by running it on a broker of its own with a scripted model."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from broker.executor import Json
from broker.routing.executors import adapter_class
from broker.testing.conformance import trials
from broker.testing.conformance.rig import Rig, Unmet
from broker.testing.provider import ScriptedProvider


class Finding(NamedTuple):
    claim: str
    fault: str | None = None


def examine(
    entry: Json,
    *,
    api: str | None = None,
    model: str = "scripted-1",
    folder: Path = Path(),
    sandbox: Json | None = None,
) -> Iterator[Finding]:
    """`entry` is as under `executors:`, with paths relative to `folder`. `model` is the provider's name for it.

    A remote agent is sent one real task. A trial that fails ends there, so the claims after it are not listed.
    """
    settings = {key: value for key, value in entry.items() if key != "adapter"}
    adapter = adapter_class(entry["adapter"]).model_validate(settings, context={"folder": folder})
    entry = entry | {name: _as_json(value) for name, value in adapter if _holds_paths(value)}
    # No remote agent could reach this broker.
    entry.pop("share_token", None)
    guarantees = adapter.guarantees
    if guarantees.gated and not guarantees.workspace:
        yield Finding("is gated", "The suite proves this with files and commands, so claim `workspace` too.")
        return
    with tempfile.TemporaryDirectory() as scratch, ScriptedProvider() as provider:
        # The name only decides which tools an agent offers.
        provider.retired = ()
        rig = Rig(
            Path(scratch), entry, adapter, provider, api or (adapter.apis or ["openai-chat"])[0], model, sandbox or {}
        )
        with rig.running("whole", own_process=True):
            yield from _outcome(trials.obeys_the_gate if guarantees.gated else trials.answers, rig)
            if guarantees.steerable and guarantees.gated and guarantees.metered:
                yield from _outcome(trials.is_steerable, rig)
            if guarantees.metered:
                yield from _outcome(trials.keeps_to_its_money, rig) if guarantees.gated else ()
                yield from _outcome(trials.is_metered, rig)
                yield from _outcome(trials.cancels, rig)
        if guarantees.gated:
            with _unlogged(), rig.running("broken", own_process=False):
                yield from _outcome(trials.needs_an_answer_from_the_gate, rig)


def assert_conforms(
    entry: Json, *, api: str | None = None, model: str = "scripted-1", sandbox: Json | None = None
) -> list[str]:
    """For an adapter's own tests. Returns the claims that were proved."""
    findings = list(examine(entry, api=api, model=model, sandbox=sandbox))
    if faults := [f"{finding.claim}: {finding.fault}" for finding in findings if finding.fault]:
        raise AssertionError("\n".join(faults))
    return [finding.claim for finding in findings]


def _outcome(trial: Callable[[Rig], Iterator[str]], rig: Rig) -> Iterator[Finding]:
    try:
        yield from map(Finding, trial(rig))
    except Unmet as unmet:
        yield Finding(trial.__name__.replace("_", " "), str(unmet))


@contextmanager
def _unlogged() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _holds_paths(value: object) -> bool:
    return isinstance(value, Path) or (isinstance(value, list | tuple) and any(isinstance(v, Path) for v in value))


def _as_json(value: Path | list[Path]) -> str | list[str]:
    return str(value) if isinstance(value, Path) else [str(path) for path in value]
