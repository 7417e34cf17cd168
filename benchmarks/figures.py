from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """One measurement, where less is better. It stands against a baseline from the same run, or against a ceiling."""

    work: str
    value: float
    unit: str
    baseline: tuple[str, float] | None = None
    times_less: float | None = None
    """The target for baseline / value. A half means that the broker may cost twice the baseline."""
    at_most: float | None = None

    def row(self) -> str:
        compared = ratio = target = met = ""
        if self.baseline:
            name, other = self.baseline
            compared, ratio = f"{name}: {_rounded(other)} {self.unit}", _times(other / self.value)
            if self.times_less:
                target, met = _times(self.times_less), "yes" if other / self.value >= self.times_less else "no"
        if self.at_most is not None:
            target, met = f"at most {self.at_most:g} {self.unit}", "yes" if self.value <= self.at_most else "no"
        return f"| {self.work} | {_rounded(self.value)} {self.unit} | {compared} | {ratio} | {target} | {met} |"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _times(ratio: float) -> str:
    return f"{_rounded(ratio)}x less" if ratio >= 1 else f"{_rounded(1 / ratio)}x more"
