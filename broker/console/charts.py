"""Where a chart's marks go, in percent of its area, so that it fits any width and its text keeps its size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from broker.console.formats import money

COLOURS = 6
"""One more, a grey, stands for all the rest."""
MAX_LABELS = 8


class Tick(NamedTuple):
    at: float
    label: str


class Block(NamedTuple):
    top: float
    height: float
    colour: int
    title: str


class Column(NamedTuple):
    centre: float
    label: str
    total: Decimal
    blocks: list[Block]


@dataclass(frozen=True)
class Stacked:
    series: Sequence[str]
    columns: list[Column]
    ticks: list[Tick]

    @property
    def width(self) -> float:
        return min(72 / len(self.columns), 9)

    @property
    def labelled(self) -> list[Column]:
        return self.columns[:: math.ceil(len(self.columns) / MAX_LABELS)]


def stacked(series: Sequence[str], amounts: Mapping[str, Sequence[Decimal]], labels: Mapping[str, str]) -> Stacked:
    """A credit counts in its column's total, but has no block."""
    top, ticks = axis(max(float(sum(max(amount, Decimal()) for amount in row)) for row in amounts.values()))
    columns = []
    for index, (bucket, row) in enumerate(amounts.items()):
        level, blocks = 100.0, []
        for colour, (name, amount) in enumerate(zip(series, row, strict=True)):
            if amount > 0:
                level -= (height := float(amount) / top * 100)
                blocks.append(Block(level, height, colour, f"{labels[bucket]}, {name}: {money(amount)}"))
        columns.append(Column((index + 0.5) / len(amounts) * 100, labels[bucket], sum(row, Decimal()), blocks))
    return Stacked(series, columns, ticks)


def axis(most_usd: float) -> tuple[float, list[Tick]]:
    """The axis's end, and round amounts along it."""
    rough = max(most_usd, 0.0004) / 4
    unit = Decimal(10) ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.8)
    steps = max(math.ceil(most_usd / float(step)), 1)
    places = 0 if step >= 1 else max(2, -step.adjusted())
    return float(step * steps), [Tick(n / steps * 100, f"${step * n:,.{places}f}") for n in range(steps + 1)]
