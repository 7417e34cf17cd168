"""What the trials come to: a comparison, regressions from a baseline, and JUnit."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from statistics import fmean
from typing import Any, TypeVar
from xml.etree.ElementTree import Element, SubElement, tostring

from broker.cli.evals.trials import Trial
from broker.cli.output import plain
from broker.routing.ranking import likely_range

K = TypeVar("K")


def comparison(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    rows = []
    for contender, own in sorted(_grouped(trials, lambda trial: trial.contender).items()):
        passed, cost = _passes(own), sum(Decimal(trial.cost_usd) for trial in own)
        low, high = likely_range(passed, len(own))
        rows.append(
            {
                "contender": contender,
                "passed": f"{passed}/{len(own)}",
                "rate": f"{passed / len(own):.0%}",
                "interval_95": f"{low:.0%} to {high:.0%}",
                "cost_usd": f"{cost:f}",
                "estimated_usd": f"{sum(Decimal(trial.estimated_usd) for trial in own):f}",
                "cost_per_pass_usd": f"{cost / passed:.6f}" if passed else None,
                "mean_steps": round(fmean(trial.steps for trial in own), 1),
                "mean_seconds": round(fmean(trial.seconds for trial in own), 2),
            }
        )
    return rows


def harness_by_model(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """A row for each executor and a column for each model, where there are several of both."""
    pairs = _grouped(trials, lambda trial: (trial.executor or "", trial.model or ""))
    executors, models = (sorted({pair[side] for pair in pairs}) for side in (0, 1))
    if len(executors) < 2 or len(models) < 2:
        return []

    def cell(own: Sequence[Trial]) -> str:
        [row] = comparison(own)
        cost = f"${row['cost_per_pass_usd']} a pass" if row["cost_per_pass_usd"] else f"${row['cost_usd']} spent"
        estimate = f" (${row['estimated_usd']} in all estimated)" if Decimal(row["estimated_usd"]) else ""
        return f"{row['passed']} ({row['interval_95']}), {cost}{estimate}"

    return [{"executor": name} | {f"on {model}": cell(pairs[name, model]) for model in models} for name in executors]


def regressions(trials: Sequence[Trial], baseline: Sequence[Trial]) -> list[str]:
    """The cases that pass less often on a contender than they did. One that is new has to pass."""
    before = _grouped(baseline, lambda trial: (trial.case, trial.contender))
    found = []
    for (case, contender), now in sorted(_grouped(trials, lambda trial: (trial.case, trial.contender)).items()):
        then = before.get((case, contender))
        if _passes(now) / len(now) < (_passes(then) / len(then) if then else 1):
            was = f", down from {_passes(then)}/{len(then)}" if then else ""
            fault = next(trial.faults[0] for trial in now if trial.faults)
            found.append(f"{case} ({contender}): {_passes(now)}/{len(now)}{was}: {fault}")
    return found


def junit(trials: Sequence[Trial]) -> bytes:
    root = Element("testsuites")
    for contender, own in sorted(_grouped(trials, lambda trial: trial.contender).items()):
        suite = SubElement(
            root, "testsuite", name=contender, tests=str(len(own)), failures=str(len(own) - _passes(own))
        )
        for trial in own:
            case = SubElement(suite, "testcase", name=plain(trial.case), classname=contender, time=str(trial.seconds))
            if trial.faults:
                SubElement(case, "failure", message=plain("; ".join(trial.faults))).text = trial.task_id
    document: bytes = tostring(root, "utf-8", xml_declaration=True)
    return document


def _passes(trials: Sequence[Trial]) -> int:
    return sum(not trial.faults for trial in trials)


def _grouped(trials: Sequence[Trial], key: Callable[[Trial], K]) -> dict[K, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return groups
