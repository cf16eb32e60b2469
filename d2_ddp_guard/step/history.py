"""This rank's recent steps, in bounded memory."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from d2_ddp_guard.core import Finding
from d2_ddp_guard.stored.runs import Step

_MOST_STEPS = 500
_GROWTH, _STEPS_OF_GROWTH = 100, 5


class History:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque(maxlen=_MOST_STEPS)
        self.first_iteration: int | None = None
        self.first_loss: float | None = None
        self.first_weight_norm: float | None = None
        self._steps_far_above = 0

    @property
    def current(self) -> Step:
        return self.steps[-1]

    @property
    def is_growing(self) -> bool:
        """Far above where the run began, for several steps: a single spike is not divergence."""
        return self._steps_far_above >= _STEPS_OF_GROWTH

    def begin(self, iteration: int) -> None:
        self.first_iteration = self.first_iteration if self.steps else iteration
        self.steps.append(Step(iteration))

    def add_first_weights(self, norms: list[float]) -> list[Finding]:
        self.first_weight_norm = self.first_weight_norm or math.hypot(*norms)
        return []

    def add_rate(self, optimizer: Any) -> None:
        rate = next((group.get("lr") for group in optimizer.param_groups), None)
        if isinstance(rate, (int, float)) and self.current.learning_rate is None:
            self.current.learning_rate = float(rate)

    def add_losses(self, losses: Mapping[str, float]) -> None:
        if not (losses and self.steps):
            return
        is_new, total = not self.current.losses, sum(losses.values())
        self.current.losses.update({str(name): value for name, value in losses.items()})
        if is_new and math.isfinite(total):
            self.first_loss = total if self.first_loss is None else self.first_loss
            is_far_above = total > _GROWTH * max(abs(self.first_loss), 1.0)
            self._steps_far_above = self._steps_far_above + 1 if is_far_above else 0
