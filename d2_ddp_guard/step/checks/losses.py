"""Checks that each loss term is finite, and that their sum does not keep growing."""

import math
from typing import Any

import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.pytorch.finite import values_of
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.rules.losses import check_losses, loss_growing
from d2_ddp_guard.step.rules.pixels import blamed_on
from d2_ddp_guard.step.state import StepState

# The loss must exceed its first value by this factor for this many steps: a single spike is not divergence.
_GROWTH, _STEPS_OF_GROWTH = 100, 5


class LossCheck(Check):
    """Reads back the step's losses, records them in the history, and reports those that are not finite or run away."""

    label, ballot_width = "losses", 2
    ignores_empty_tallies = True
    _was_growing, _steps_far_above = False, 0

    def probe(self, step: StepState) -> None:
        names, history = list(step.losses), step.run.history

        def judge(values: list[float]) -> list[Finding]:
            named, total = dict(zip(names, values, strict=True)), sum(values)
            if named and history.steps:
                is_new = not history.current.losses
                history.current.losses.update({str(name): value for name, value in named.items()})
                if is_new and math.isfinite(total):
                    history.first_loss = total if history.first_loss is None else history.first_loss
                    is_far_above = total > _GROWTH * max(abs(history.first_loss), 1.0)
                    self._steps_far_above = self._steps_far_above + 1 if is_far_above else 0
            if math.isfinite(total):
                return []
            return check_losses(named, in_float16=any(each.autocast is torch.float16 for each in step.forwards))

        step.probes.add([_scalar(loss) for loss in step.losses.values()], judge)

    def ballot(self, step: StepState) -> list[int]:
        """Returns whether this rank's loss is growing, and whether any rank's was at the last vote."""
        return [self._steps_far_above >= _STEPS_OF_GROWTH, self._was_growing]

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        history, (is_growing, was_growing) = step.run.history, tally
        self._was_growing = bool(is_growing)
        if was_growing or step.run.in_range_test:
            return None
        mine = [history.first_loss or 0.0, sum(history.current.losses.values())] if self.ballot(step)[0] else None
        first, latest = step.run.comm.gather_broadcast(mine, lambda told: next(filter(None, told.values())))
        finding = loss_growing(first, latest, step.run.adapter.terms.learning_rate)
        return [blamed_on(step.run.misfit, finding) if step.run.misfit else finding]


def _scalar(loss: Any) -> torch.Tensor:
    """Returns the sum of `loss` as a detached float32 scalar. `loss` is a tensor, a number, or a list of them."""
    if type(loss) is torch.Tensor and loss.dtype is torch.float32 and not loss.ndim:
        return loss.detach()
    if isinstance(loss, (list, tuple)):
        return _scalar(loss[0] if len(loss) == 1 else sum(map(_scalar, loss)))
    if not isinstance(loss, torch.Tensor):
        return torch.tensor(float(loss), device="cpu")
    return values_of(loss).float().sum()
