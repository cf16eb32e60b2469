"""The recent steps of many ranks: one rank's in full, and the range of all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from d2_ddp_guard.stored.runs import Step

Range = dict[int, tuple[float, float]]
"""By iteration, the least and the greatest finite value."""


@dataclass
class Histories:
    wanted_rank: int | None = None
    """The one to keep in full, if it turns up. Otherwise the first is kept."""
    rank: int | None = None
    steps: Sequence[Step] = ()
    count: int = 0
    losses: Range = field(default_factory=dict)
    gradient_norms: Range = field(default_factory=dict)

    def add(self, rank: int, steps: Sequence[Step]) -> None:
        if not steps:
            return
        self.count += 1
        if self.rank is None or rank == self.wanted_rank:
            self.rank, self.steps = rank, steps
        for step in steps:
            _widen(self.losses, step.iteration, total_loss(step))
            _widen(self.gradient_norms, step.iteration, step.gradient_norm)


def total_loss(step: Step) -> float | None:
    return sum(step.losses.values()) if step.losses else None


def _widen(extremes: Range, iteration: int, value: float | None) -> None:
    if value is not None and math.isfinite(value):
        low, high = extremes.get(iteration, (value, value))
        extremes[iteration] = min(low, value), max(high, value)
